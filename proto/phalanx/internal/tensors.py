"""Tensor specs, dtypes and their wire encoding, shared by the router and a tensor model's worker."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from phalanx.internal import tensor_worker_pb2 as pb

Array = np.ndarray[Any, Any]
Arrays = Mapping[str, Array]
DType = np.dtype[Any]

BYTES: DType = np.dtype(object)  # strings: each element is a `bytes`
_NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES: dict[str, DType] = {**{name: np.dtype(name) for name in _NUMBERS.split()}, "string": BYTES}
NAME_OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()}

FREE = -1
ANY_SIZE = range(2**63 - 1)

# The first of these that a version's directory has is served.
FORMAT_OF_FILE = {"model.pt2": "pt2", "model.onnx": "onnx", "model.pt": "torchscript"}

# What an embedding model is fed, of which it must take the first two, and what its worker adds to its outputs.
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
POOLED_OUTPUT = "pooled"


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. TorchScript records no dtypes or shapes, so they are None unless the config has them."""

    name: str
    dtype: DType | None = None
    ranges: tuple[range, ...] | None = None  # the sizes that each axis may have, the batch's included
    optional: bool = False

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if self.ranges is None else tuple(sizes[0] if len(sizes) == 1 else FREE for sizes in self.ranges)

    def encoded(self) -> pb.Spec:
        return pb.Spec(
            name=self.name,
            dtype="" if self.dtype is None else NAME_OF_DTYPE[self.dtype],
            has_shape=self.ranges is not None,
            axes=[pb.Spec.Axis(least=sizes[0], most=sizes[-1]) for sizes in self.ranges or ()],
            optional=self.optional,
        )

    @classmethod
    def decoded(cls, spec: pb.Spec) -> Self:
        ranges = tuple(range(axis.least, axis.most + 1) for axis in spec.axes)
        return cls(spec.name, DTYPES.get(spec.dtype), ranges if spec.has_shape else None, spec.optional)


def ranges_of(shape: Sequence[int]) -> tuple[range, ...]:
    return tuple(ANY_SIZE if size == FREE else range(size, size + 1) for size in shape)


def encode(arrays: Arrays) -> list[pb.Array]:
    return [
        pb.Array(name=name, dtype="string", shape=array.shape, elements=array.ravel().tolist())
        if array.dtype == BYTES
        else pb.Array(name=name, dtype=NAME_OF_DTYPE[array.dtype], shape=array.shape, data=array.tobytes())
        for name, array in arrays.items()
    ]


def decode(messages: Iterable[pb.Array]) -> dict[str, Array]:
    """The arrays of numbers are read-only."""
    return {each.name: _elements(each).reshape(tuple(each.shape)) for each in messages}


def _elements(message: pb.Array) -> Array:
    if message.dtype == "string":
        return np.array(list(message.elements), BYTES)
    return np.frombuffer(message.data, DTYPES[message.dtype])
