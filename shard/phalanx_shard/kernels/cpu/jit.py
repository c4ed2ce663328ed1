"""JIT compilation of the CPU kernels with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import extending

from phalanx_shard.kernels.cpu.compile_cache import usual_cache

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
    return usual_cache().compile(function, signature, **_OPTIONS)
