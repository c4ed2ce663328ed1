from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("inputs", "outputs", "max_batch_rows", "device")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Spec]
    outputs: _containers.RepeatedCompositeFieldContainer[Spec]
    max_batch_rows: int
    device: str
    def __init__(self, inputs: _Optional[_Iterable[_Union[Spec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Spec, _Mapping]]] = ..., max_batch_rows: _Optional[int] = ..., device: _Optional[str] = ...) -> None: ...

class Spec(_message.Message):
    __slots__ = ("name", "dtype", "has_shape", "axes", "optional")
    class Axis(_message.Message):
        __slots__ = ("least", "most")
        LEAST_FIELD_NUMBER: _ClassVar[int]
        MOST_FIELD_NUMBER: _ClassVar[int]
        least: int
        most: int
        def __init__(self, least: _Optional[int] = ..., most: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    HAS_SHAPE_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    has_shape: bool
    axes: _containers.RepeatedCompositeFieldContainer[Spec.Axis]
    optional: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., has_shape: bool = ..., axes: _Optional[_Iterable[_Union[Spec.Axis, _Mapping]]] = ..., optional: bool = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("name", "dtype", "shape", "data", "elements")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    elements: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., elements: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("inputs", "outputs")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Array]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("outputs", "error", "is_out_of_memory", "seconds")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    IS_OUT_OF_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Array]
    error: str
    is_out_of_memory: bool
    seconds: float
    def __init__(self, outputs: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., error: _Optional[str] = ..., is_out_of_memory: bool = ..., seconds: _Optional[float] = ...) -> None: ...
