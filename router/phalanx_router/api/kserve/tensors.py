"""KServe v2's datatypes, and its tensors to and from arrays."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from phalanx.internal.tensors import BYTES, DTYPES, Array, DType
from phalanx_router.api.common import tensors
from phalanx_router.api.common.tensors import Declare
from phalanx_router.errors import InvalidRequestError, quoted

_LENGTH = struct.Struct("<I")  # stands before each raw BYTES element
_BFLOAT16 = "BF16"


class Datatype(NamedTuple):
    dtype: DType
    contents_field: str = ""  # of gRPC's typed contents


DATATYPES = {
    "BOOL": Datatype(DTYPES["bool"], "bool_contents"),
    **{f"UINT{bits}": Datatype(DTYPES[f"uint{bits}"], "uint_contents") for bits in (8, 16, 32)},
    "UINT64": Datatype(DTYPES["uint64"], "uint64_contents"),
    **{f"INT{bits}": Datatype(DTYPES[f"int{bits}"], "int_contents") for bits in (8, 16, 32)},
    "INT64": Datatype(DTYPES["int64"], "int64_contents"),
    _BFLOAT16: Datatype(DTYPES["float32"]),
    "FP16": Datatype(DTYPES["float16"]),
    "FP32": Datatype(DTYPES["float32"], "fp32_contents"),
    "FP64": Datatype(DTYPES["float64"], "fp64_contents"),
    "BYTES": Datatype(BYTES, "bytes_contents"),
}
DATATYPE_OF_DTYPE = {datatype.dtype: name for name, datatype in DATATYPES.items() if name != _BFLOAT16}


class Sent(NamedTuple):
    """An input as it has arrived, of which nothing is checked or decoded yet."""

    name: str
    datatype: str
    shape: Sequence[int]
    contents: memoryview | list[Any] | Sequence[Any]  # raw, JSON, or a protobuf list
    content_type: str | None = None


def decode(sent: Iterable[Sent], declare: Declare) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for each in sent:
        if each.name in arrays:
            raise InvalidRequestError("inputs", f"has `{each.name}` twice")
        if each.datatype not in DATATYPES:
            raise InvalidRequestError(quoted(each.name), f"must have one of the datatypes {', '.join(DATATYPES)}")
        dtype = DATATYPES[each.datatype].dtype
        if each.content_type == "str" and dtype != BYTES:
            raise InvalidRequestError(quoted(each.name), "must have the datatype BYTES if its `content_type` is str")
        count = declare(each.name, dtype, each.shape)
        arrays[each.name] = _elements(each, dtype, count).reshape(tuple(each.shape))
    return arrays


def described(name: str, array: Array) -> dict[str, Any]:
    """The keys are the same in JSON and in the gRPC messages."""
    return {"name": name, "datatype": DATATYPE_OF_DTYPE[array.dtype], "shape": array.shape}


def to_raw(array: Array) -> bytes:
    if array.dtype == BYTES:
        return b"".join([_LENGTH.pack(len(element)) + element for element in array.flat])
    return array.tobytes()


def to_json(name: str, array: Array) -> Any:
    try:
        return tensors.nested(tensors.spelled(array.ravel(), bytes.decode) if array.dtype == BYTES else array.ravel())
    except UnicodeDecodeError:
        raise InvalidRequestError(name, "is not UTF-8, so it must be asked for with `binary_data`") from None


def _elements(sent: Sent, dtype: DType, count: int) -> Array:
    name, datatype, shape, contents, _ = sent
    if isinstance(contents, memoryview):
        if dtype == BYTES:
            return _split_elements(name, contents, count)
        if datatype == _BFLOAT16:
            return tensors.from_bfloat16(tensors.from_raw(name, tensors.BFLOAT16_BITS, count, contents))
        return tensors.from_raw(name, dtype, count, contents)
    if isinstance(contents, list):
        nesting, contents = tensors.flattened(name, contents)
        if len(nesting) > 1 and nesting != list(shape):
            raise InvalidRequestError(name, f"must be flat, or nested as its shape {list(shape)} says")
    if len(contents) != count:
        raise tensors.wrong_count(name, count, len(contents))
    return (tensors.from_values if isinstance(contents, list) else tensors.from_repeated)(name, dtype, contents)


def _split_elements(name: str, raw: memoryview, count: int) -> Array:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and (start := end + _LENGTH.size) <= len(raw):
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(bytes(raw[start:end]))
    if len(elements) != count or end != len(raw):
        problem = f"must hold {count} BYTES, each after its length, which its {len(raw)} raw bytes do not"
        raise InvalidRequestError(name, problem)
    return np.array(elements, BYTES)
