"""Where Triton keeps what it compiles. It cannot compile at all without a directory to write to."""

import json
import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from phalanx_shard.kernels import checksums

logger = logging.getLogger(__name__)


class CheckedCacheManager(FileCacheManager):  # type: ignore[misc]
    """Takes a damaged file for a missing one, and moves elsewhere when the disk fills up."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_cache = not override and not dump  # those directories are a developer's own
        try:
            super().__init__(key, override, dump)
        except OSError as error:
            _move_cache(f"{triton.knobs.cache.dir!r} ({error.strerror})")
            super().__init__(key, override, dump)

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) and self._is_usable(Path(self.cache_dir, filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Triton leaves out a member that is missing, and then fails for lack of it."""
        if (group := super().get_group(filename)) is None:
            return None
        members: dict[str, str] = json.loads(Path(self.cache_dir, f"__grp__{filename}").read_bytes())["child_paths"]
        return members if members == group and all(self._is_usable(Path(path)) for path in group.values()) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        try:
            return self._put(data, filename, binary)
        except OSError as error:
            _move_cache(f"{self.cache_dir!r} ({error.strerror})")
            super().__init__(self.key)
            return self._put(data, filename, binary)

    def _put(self, data: Any, filename: str, binary: bool) -> str:
        path: str = super().put(data, filename, binary)
        checksums.record(Path(path))
        return path

    def _is_usable(self, path: Path) -> bool:
        return not self._is_cache or checksums.is_intact(path)


def install() -> None:
    """Containers often have a read-only home, or a user with none."""
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCacheManager
    usual = triton.knobs.cache.dir
    if not usual or not _is_writable(Path(usual)):
        _move_cache(repr(usual))


def _move_cache(unwritable: str) -> None:
    with suppress(OSError):  # with nowhere to write, the self-check reports Triton's own error
        triton.knobs.cache.dir = substitute = str(_private_directory())
        logger.warning(f"cannot write to {unwritable}, so Triton's cache is in {substitute}; set TRITON_CACHE_DIR")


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
