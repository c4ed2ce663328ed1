"""JIT compilation of the CPU kernels with numba, and their cache on disk."""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba import extending

from phalanx.internal import protocol

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy"}  # no checks for division by zero


def device_function(function: Function) -> Function:
    """Compile a helper into the kernels that call it. Python itself cannot call the result."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A device function that is not compiled by itself. Each that is takes as long again as all that it calls."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Define a helper by a function that returns its signature and the generator of its LLVM code."""
    return cast(Callable[..., Any], extending.intrinsic(function))


def kept_alive(function: Function) -> Function:
    """A cache for results that are used by address. `functools.cache` drops one that two threads make at once."""
    results: dict[Any, Any] = {}
    return cast(Function, lambda *key: results[key] if key in results else results.setdefault(key, function(*key)))


def compile_cached(function: Callable[..., Any], signature: Any) -> Any:
    """Compile to a C function, or load it from the cache. Calling its `ctypes` releases the GIL."""
    if (directory := _cache_directory()) is None:
        return numba.cfunc(signature, **_OPTIONS)(function)
    # Ranks start together. One compiles while the others wait, and then they load its work.
    with FileLock(directory / "lock"):
        numba.config.CACHE_DIR = str(directory)
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


@cache
def _cache_directory() -> Path | None:
    # numba notices only a change to a function's own file, so the directory is named after all of them.
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "interface.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(protocol.__file__)]))
    try:
        root = os.environ.get("NUMBA_CACHE_DIR") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "phalanx"
        )
        directory = Path(root, f"kernels-{digest.hexdigest()[:16]}")
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "lock").touch()
    except (OSError, RuntimeError) as error:
        logger.warning(
            f"kernels will be compiled at every start, unless NUMBA_CACHE_DIR is a writable directory: {error}"
        )
        return None
    return directory
