"""Inputs that come as plain values, in JSON or in examples, and so take their type from the model."""

import base64
from collections.abc import Sequence
from typing import Any

from phalanx.internal.tensors import BYTES, DTYPES, Array, DType, TensorSpec
from phalanx_router.api.common import tensors
from phalanx_router.errors import InvalidRequestError

_GUESSES: dict[type, str] = {float: "float32", int: "int64", bool: "bool"}


def dtype_of(spec: TensorSpec, values: Sequence[Any]) -> DType:
    """TorchScript records none, so without a config the values have to tell."""
    if spec.dtype is not None:
        return spec.dtype
    kinds = set(map(type, values)) or {float}
    return next((DTYPES[name] for kind, name in _GUESSES.items() if kind in kinds), BYTES)


def is_base64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def array_of(name: str, dtype: DType, values: Sequence[Any]) -> Array:
    if dtype == BYTES:
        values = [_from_base64(name, value["b64"]) if is_base64(value) else value for value in values]
    return tensors.from_values(name, dtype, values)


def to_json(name: str, array: Array) -> Any:
    """By TF-Serving's rule, strings are binary if their tensor's name says so."""
    if array.dtype == BYTES:
        array = tensors.spelled(array, _as_base64 if name.endswith("_bytes") else _as_text)
    return tensors.nested(array)


def _from_base64(name: str, text: str) -> bytes:
    bare = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise InvalidRequestError(name, "has a `b64` that is not Base64") from None


def _as_base64(string: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(string).decode()}


def _as_text(string: bytes) -> str | dict[str, str]:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return _as_base64(string)
