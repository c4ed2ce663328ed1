"""The CPU kernels' cache on disk. Whatever is wrong with it costs only the time to compile them again."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from phalanx.internal import protocol
from phalanx_shard.kernels import checksums

logger = logging.getLogger(__name__)

_SUFFIXES = (".nbi", ".nbc")


class KernelCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_writable = True

    def compile(self, function: Callable[..., Any], signature: Any, **options: Any) -> Any:
        entry = self._directory / f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        # numba loses what it has compiled if it cannot save it, so that is not tried a second time.
        if self._is_writable or _files_in(entry):
            try:
                self._directory.mkdir(parents=True, exist_ok=True)
                # Ranks start together. One compiles while the others wait, and then they load its work.
                with FileLock(self._directory / "lock"):
                    return _compile_into(entry, function, signature, options)
            except (OSError, RuntimeError) as error:  # the second is numba's, for a directory that it cannot write to
                if self._is_writable:
                    problem = f"cannot write to {self._directory}, so kernels will be compiled at every start"
                    logger.warning(f"{problem}; make room there, or set NUMBA_CACHE_DIR: {error}")
                self._is_writable = False
        return numba.cfunc(signature, **options)(function)


@cache
def usual_cache() -> KernelCache:
    # numba notices only a change to a function's own file, so the directory is named after all of them.
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "interface.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(protocol.__file__)]))
    home = os.path.expanduser("~")  # noqa: PTH111 - Path.home raises for a user who has none
    caches = os.environ.get("XDG_CACHE_HOME") or Path("/" if home == "~" else home, ".cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or Path(caches, "phalanx")
    return KernelCache(Path(root, f"kernels-{digest.hexdigest()[:16]}"))


def _compile_into(entry: Path, function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
    if damaged := [path for path in _files_in(entry) if not checksums.is_intact(path)]:
        logger.warning(f"{damaged[0]} is damaged, so its kernel is compiled again")
        shutil.rmtree(entry)
    numba.config.CACHE_DIR = str(entry)
    numba.config.CACHE_LOCATOR_CLASSES = "UserProvidedCacheLocator"  # or it would turn to places that are not checked
    try:
        compiled = numba.cfunc(signature, cache=True, **options)(function)
        if not compiled.cache_hits:
            for path in _files_in(entry):
                checksums.record(path)
    except OSError:
        shutil.rmtree(entry, ignore_errors=True)  # or the next start would find it damaged
        raise
    return compiled


def _files_in(entry: Path) -> list[Path]:
    """numba's index of a kernel's variants, and their code."""
    return [Path(folder, name) for folder, _, names in os.walk(entry) for name in names if name.endswith(_SUFFIXES)]
