"""A tensor model's signature (its inputs and outputs), and the one check of a request against it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from phalanx.internal.tensors import ANY_SIZE, NAME_OF_DTYPE, DType, TensorSpec
from phalanx_router.errors import InvalidRequestError, quoted

MAX_AXES = 32  # numpy's own limit


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]  # empty if only running the model tells

    def input(self, name: str) -> TensorSpec:
        check_names("inputs", [name], self.inputs)
        return self.inputs[name]

    def check_input(self, name: str, dtype: DType, shape: Sequence[int]) -> int:
        """Returns the bytes that such an array takes, where an empty axis counts as one of size 1."""
        spec = self.input(name)
        if spec.dtype is not None and dtype != spec.dtype:
            given = NAME_OF_DTYPE.get(dtype, dtype.name)
            raise InvalidRequestError(name, f"must have the type {NAME_OF_DTYPE[spec.dtype]}, not {given}")
        if dtype not in NAME_OF_DTYPE:
            raise InvalidRequestError(name, f"must have one of the types {', '.join(NAME_OF_DTYPE.values())}")
        if len(shape) > MAX_AXES:
            raise InvalidRequestError(name, f"must have at most {MAX_AXES} axes")
        ranges = (ANY_SIZE,) * len(shape) if spec.ranges is None else spec.ranges
        if len(shape) != len(ranges) or not all(size in sizes for size, sizes in zip(shape, ranges, strict=True)):
            expected = ", ".join(map(_spelled, ranges))
            raise InvalidRequestError(name, f"must have the shape [{expected}], not {list(shape)}")
        return dtype.itemsize * math.prod([size or 1 for size in shape])

    def check_complete(self, names: Collection[str]) -> None:
        for spec in self.inputs.values():
            if not spec.optional and spec.name not in names:
                raise InvalidRequestError("inputs", f"must include `{spec.name}`")


def check_names(field: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InvalidRequestError(field, f"has `{quoted(name)}`, but the model's {field} are {', '.join(known)}")


def _spelled(sizes: range) -> str:
    if len(sizes) == 1:
        return str(sizes[0])
    if sizes.stop == ANY_SIZE.stop:
        return f"{sizes[0]} or more" if sizes[0] else "any"
    return f"{sizes[0]} to {sizes[-1]}" if sizes[0] else f"up to {sizes[-1]}"
