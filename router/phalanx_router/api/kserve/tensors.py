"""Tensors as the protocol carries them, whatever they mean to a model."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from phalanx_router.errors import InvalidRequestError

_LENGTH = struct.Struct("<I")  # stands before each raw BYTES element
_MAX_QUOTED_CHARACTERS = 60


class Datatype(NamedTuple):
    config_name: str  # in a model's configuration
    contents_field: str  # of gRPC's typed contents
    raw_format: str  # for struct; empty if elements differ in size
    value_types: tuple[type, ...]


DATATYPES = {
    "BOOL": Datatype("TYPE_BOOL", "bool_contents", "?", (bool,)),
    "UINT32": Datatype("TYPE_UINT32", "uint_contents", "I", (int,)),
    "FP32": Datatype("TYPE_FP32", "fp32_contents", "f", (float, int)),
    "BYTES": Datatype("TYPE_STRING", "bytes_contents", "", (bytes, str)),
}


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    values: Sequence[Any]  # flat and row-major

    def raw(self) -> bytes:
        if raw_format := DATATYPES[self.datatype].raw_format:
            return struct.pack(f"<{len(self.values)}{raw_format}", *self.values)
        elements = (value.encode() if isinstance(value, str) else value for value in self.values)
        return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


class Sent(NamedTuple):
    """An input as it has arrived, of which nothing is checked or decoded yet."""

    name: str
    datatype: str
    shape: Sequence[int]
    contents: memoryview | Sequence[Any]  # raw, or a value for each element


class Spec(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]  # in an output, -1 is any size
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    is_decoupled: bool  # a request may have several responses

    def read(self, sent: Iterable[Sent]) -> dict[str, Tensor]:
        """A tensor is decoded only once it matches its spec, so no size that a caller declares is ever allocated."""
        tensors: dict[str, Tensor] = {}
        for each in sent:
            spec = _find("inputs", self.inputs, each.name, seen=tensors)
            if each.datatype != spec.datatype:
                raise InvalidRequestError(spec.name, f"must have the datatype {spec.datatype}")
            if len(each.shape) != len(spec.shape) or tuple(each.shape) != spec.shape:
                raise InvalidRequestError(spec.name, f"must have the shape {list(spec.shape)}")
            tensors[spec.name] = Tensor(spec.name, spec.datatype, spec.shape, _values(spec, each.contents))
        for spec in self.inputs:
            if not spec.optional and spec.name not in tensors:
                raise InvalidRequestError("inputs", f"must include `{spec.name}`")
        return tensors

    def check_outputs(self, names: Iterable[str]) -> list[str]:
        checked: list[str] = []
        for name in names:
            checked.append(_find("outputs", self.outputs, name, seen=checked).name)
        return checked


def refuse_parameters(tensor_name: str, parameters: Iterable[str]) -> None:
    """Those of a tensor ask for shared memory or classification."""
    for name in parameters:
        raise InvalidRequestError(quoted(tensor_name), f"has the parameter `{quoted(name)}`, which is not supported")


def quoted(name: str) -> str:
    return name[:_MAX_QUOTED_CHARACTERS]


def _find(field: str, specs: Sequence[Spec], name: str, seen: Iterable[str]) -> Spec:
    if name in seen:
        raise InvalidRequestError(field, f"has `{name}` twice")
    if (spec := next((spec for spec in specs if spec.name == name), None)) is None:
        known = ", ".join(spec.name for spec in specs)
        raise InvalidRequestError(field, f"has `{quoted(name)}`, but the model's {field} are {known}")
    return spec


def _values(spec: Spec, contents: memoryview | Sequence[Any]) -> Sequence[Any]:
    datatype, count = DATATYPES[spec.datatype], math.prod(spec.shape)
    expected = f"must hold {count} {spec.datatype} value{'s' * (count != 1)}"
    if not isinstance(contents, memoryview):
        if len(contents) != count or not all(type(value) in datatype.value_types for value in contents):
            raise InvalidRequestError(spec.name, expected)
        return contents
    try:
        if datatype.raw_format:
            return struct.unpack(f"<{count}{datatype.raw_format}", contents)
        return _split_elements(contents, count)
    except struct.error:
        raise InvalidRequestError(spec.name, f"{expected}, which its {len(contents)} raw bytes do not") from None


def _split_elements(raw: memoryview, count: int) -> list[bytes]:
    elements, end = [], 0
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(bytes(raw[start:end]))
    if end != len(raw):
        raise struct.error
    return elements
