"""Tensor codecs: arrays from raw bytes, protobuf lists and JSON, and back to JSON.

A protocol first declares an input, which checks its type and shape against the model and the limits. Only then does
it decode, so no size that a caller merely claims is ever allocated.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from phalanx.internal.tensors import BYTES, DTYPES, NAME_OF_DTYPE, Array, Arrays, DType
from phalanx_router.errors import InvalidRequestError, quoted

Declare = Callable[[str, DType, Sequence[int]], int]  # as TensorRequest.declare
_Result = TypeVar("_Result")

MAX_NAMES = 1024
BFLOAT16_BITS = DTYPES["uint16"]  # numpy has no such type, and a model that computes in it takes float32
STEP = 1 << 14  # so many bytes or elements take a few milliseconds at worst
_TYPES_OF_KIND: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str, bytes}}
_WORDS = {bool: "a boolean", int: "an integer", float: "a float", list: "a list", dict: "an object", type(None): "null"}


async def aside_if_large(size: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """A thread keeps the event loop going, but reaching one costs more than all of a small request's work."""
    return work(*arguments) if size <= STEP else await asyncio.to_thread(work, *arguments)


def size_of(arrays: Arrays) -> int:
    return sum([array.size + (sum(map(len, array.flat)) if array.dtype == BYTES else 0) for array in arrays.values()])


def distinct(field: str, names: Iterable[str]) -> list[str]:
    seen: dict[str, None] = {}
    for name in names:
        if name in seen:
            raise InvalidRequestError(field, f"has `{quoted(name)}` twice")
        if len(seen) == MAX_NAMES:
            raise InvalidRequestError(field, f"has more than {MAX_NAMES} entries")
        seen[name] = None
    return list(seen)


def wrong_count(name: str, count: int, given: int) -> InvalidRequestError:
    return InvalidRequestError(name, f"must hold {count} value{'s' * (count != 1)} to fill its shape, not {given}")


def from_raw(name: str, dtype: DType, count: int, raw: bytes | memoryview) -> Array:
    """Numbers, little-endian as is every machine that torch has builds for."""
    if len(raw) != count * dtype.itemsize:
        raise InvalidRequestError(name, f"must hold {count * dtype.itemsize} bytes to fill its shape, not {len(raw)}")
    # Kernels count on a boolean's byte being 0 or 1.
    return np.frombuffer(raw, np.uint8).astype(bool) if dtype.kind == "b" else np.frombuffer(raw, dtype)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def from_repeated(name: str, dtype: DType, values: Sequence[Any]) -> Array:
    """A protobuf list, whose integers may be wider than `dtype`."""
    if dtype == BYTES:
        return np.array(list(values), BYTES)
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return _narrowed(name, dtype, np.array(values, np.int64))
    return np.array(values, dtype)


def from_values(name: str, dtype: DType, values: Sequence[Any]) -> Array:
    """Python's values, as JSON gives them. An integer may stand for a float, and nothing else for another kind."""
    if wrong := set(map(type, values)) - _TYPES_OF_KIND[dtype.kind]:
        given = min(_WORDS.get(kind, "a string") for kind in wrong)
        raise InvalidRequestError(name, f"must hold only {NAME_OF_DTYPE[dtype]} values, but has {given}")
    if dtype == BYTES:
        return np.array([value.encode() if isinstance(value, str) else value for value in values], BYTES)
    if dtype.kind in "iu":
        return _narrowed(name, dtype, np.array(values, object))
    try:
        with np.errstate(over="raise"):
            return np.array(values, np.float64).astype(dtype)
    except (OverflowError, FloatingPointError):
        raise InvalidRequestError(name, f"has a value that is too large for {NAME_OF_DTYPE[dtype]}") from None


def _narrowed(name: str, dtype: DType, integers: Array) -> Array:
    limits = np.iinfo(dtype)
    if integers.size and not (limits.min <= integers.min() and integers.max() <= limits.max):
        raise InvalidRequestError(name, f"must hold {NAME_OF_DTYPE[dtype]} values, from {limits.min} to {limits.max}")
    return integers.astype(dtype)


def flattened(name: str, nested: Any) -> tuple[list[int], list[Any]]:
    """The shape and the values of lists within lists. A list that is left among the values fails as one of them."""
    shape, level = [], [nested]
    while level and type(level[0]) is list:
        shape.append(len(level[0]))
        if set(map(type, level)) != {list} or set(map(len, level)) != {shape[-1]}:
            problem = f"is ragged: at depth {len(shape)}, not everything is a list of {shape[-1]} like the first"
            raise InvalidRequestError(name, problem)
        level = list(chain.from_iterable(level))
    return shape, level


def spelled(strings: Array, spell: Callable[[bytes], Any]) -> Array:
    return np.array([spell(each) for each in strings.flat], object).reshape(strings.shape)


def nested(array: Array) -> Any:
    """For JSON. The encoder lets other threads run only within Python code, so a large array becomes a generator."""
    return array.tolist() if array.size <= STEP else _rows(array)


def _rows(array: Array) -> Iterator[Any]:
    if rows_per_step := STEP * len(array) // array.size:
        for start in range(0, len(array), rows_per_step):
            yield from array[start : start + rows_per_step].tolist()
    else:
        yield from map(_rows, array)
