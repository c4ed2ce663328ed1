"""Where Triton keeps what it compiles. It cannot compile at all without a directory to write to."""

import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import triton

logger = logging.getLogger(__name__)


def ensure_writable() -> None:
    """Containers often have a read-only home, or a user with none."""
    usual = triton.knobs.cache.dir
    if usual and _is_writable(Path(usual)):
        return
    with suppress(OSError):  # with nowhere to write, the self-check reports Triton's own error
        triton.knobs.cache.dir = substitute = str(_private_directory())
        logger.warning(f"cannot write to {usual!r}, so Triton's cache is in {substitute}; set TRITON_CACHE_DIR")


def _is_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        Path(tempfile.mkdtemp(dir=directory)).rmdir()
    except OSError:
        return False
    return True


def _private_directory() -> Path:
    """The name is fixed so that a restarted shard need not compile again. Triton runs code that it finds there."""
    directory = Path(tempfile.gettempdir(), f"phalanx-triton-{os.getuid()}")
    with suppress(FileExistsError):
        directory.mkdir(0o700)
    found = directory.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and stat.S_IMODE(found.st_mode) == 0o700:
        return directory
    return Path(tempfile.mkdtemp(prefix="phalanx-triton-"))
