"""TensorFlow's TensorProto, to and from arrays."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from phalanx.internal import tfserving_pb2 as pb
from phalanx.internal.tensors import BYTES, DTYPES, Array, DType
from phalanx_router.api.common import tensors
from phalanx_router.api.common.tensors import Declare
from phalanx_router.errors import InvalidRequestError, quoted
from phalanx_router.tensor_models.signature import MAX_AXES

_CONTENT = "tensor_content"
_HALVES = "half_val"
# On the wire, a list of these is its raw bytes behind a tag, which gives the field and says that a length follows.
_TAG_OF_RAW_FIELD = {
    name: bytes([pb.Tensor.DESCRIPTOR.fields_by_name[name].number << 3 | 2])
    for name in ("float_val", "double_val", "bool_val")
}


class _Type(NamedTuple):
    dtype: DType
    field: str


_TYPES = {
    pb.DT_BOOL: _Type(DTYPES["bool"], "bool_val"),
    pb.DT_UINT8: _Type(DTYPES["uint8"], "int_val"),
    pb.DT_UINT16: _Type(DTYPES["uint16"], "int_val"),
    pb.DT_UINT32: _Type(DTYPES["uint32"], "uint32_val"),
    pb.DT_UINT64: _Type(DTYPES["uint64"], "uint64_val"),
    pb.DT_INT8: _Type(DTYPES["int8"], "int_val"),
    pb.DT_INT16: _Type(DTYPES["int16"], "int_val"),
    pb.DT_INT32: _Type(DTYPES["int32"], "int_val"),
    pb.DT_INT64: _Type(DTYPES["int64"], "int64_val"),
    pb.DT_BFLOAT16: _Type(DTYPES["float32"], _HALVES),
    pb.DT_HALF: _Type(DTYPES["float16"], _HALVES),
    pb.DT_FLOAT: _Type(DTYPES["float32"], "float_val"),
    pb.DT_DOUBLE: _Type(DTYPES["float64"], "double_val"),
    pb.DT_STRING: _Type(BYTES, "string_val"),
}
TYPE_OF_DTYPE = {kind.dtype: number for number, kind in _TYPES.items() if number != pb.DT_BFLOAT16}


def decode(messages: Mapping[str, pb.Tensor], declare: Declare) -> dict[str, Array]:
    return {name: _decoded(name, messages[name], declare) for name in messages}


def encode(array: Array, message: pb.Tensor) -> None:
    """Into the `_val` lists, as TF-Serving and Navi do, since many clients read those and nothing else."""
    message.dtype = TYPE_OF_DTYPE[array.dtype]
    message.tensor_shape.SetInParent()
    for size in array.shape:
        message.tensor_shape.dim.add(size=size)
    field = _TYPES[message.dtype].field
    if field in _TAG_OF_RAW_FIELD and array.size:
        message.MergeFromString(_TAG_OF_RAW_FIELD[field] + BytesValue(value=array.tobytes()).SerializeToString()[1:])
        return
    flat = array.ravel().view(np.uint16) if field == _HALVES else array.ravel()
    for start in range(0, flat.size, tensors.STEP):
        getattr(message, field).extend(flat[start : start + tensors.STEP].tolist())


def _decoded(name: str, message: pb.Tensor, declare: Declare) -> Array:
    if message.dtype not in _TYPES:
        raise InvalidRequestError(
            quoted(name), f"must have one of the types {', '.join(map(pb.DataType.Name, _TYPES))}"
        )
    if message.tensor_shape.unknown_rank:
        raise InvalidRequestError(quoted(name), "must have a known shape")
    dtype, field = _TYPES[message.dtype]
    shape = [dim.size for dim in message.tensor_shape.dim[: MAX_AXES + 1]]  # one too many is enough to be refused
    count = declare(name, dtype, shape)
    if field != _HALVES:
        return _elements(name, message, dtype, count).reshape(shape)
    bits = _elements(name, message, tensors.BFLOAT16_BITS, count).reshape(shape)
    return bits.view(dtype) if message.dtype == pb.DT_HALF else np.asarray(tensors.from_bfloat16(bits))


def _elements(name: str, message: pb.Tensor, dtype: DType, count: int) -> Array:
    given = {field.name: value for field, value in message.ListFields() if field.name not in ("dtype", "tensor_shape")}
    field = _TYPES[message.dtype].field
    if given.keys() == {_CONTENT} and dtype != BYTES:
        return tensors.from_raw(name, dtype, count, given[_CONTENT])
    if not given:
        return np.full(count, b"" if dtype == BYTES else 0, dtype)
    if given.keys() != {field}:  # or values in the wrong list would be taken for zeros
        places = f"`{field}`" if dtype == BYTES else f"either `{_CONTENT}` or `{field}`"
        raise InvalidRequestError(name, f"must have its values in {places}, but has {' and '.join(given)}")
    if len(given[field]) > count:
        raise tensors.wrong_count(name, count, len(given[field]))
    values = tensors.from_repeated(name, dtype, given[field])
    return values if len(values) == count else np.concatenate([values, values[-1:].repeat(count - len(values))])
