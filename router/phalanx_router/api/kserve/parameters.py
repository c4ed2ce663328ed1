"""KServe v2's parameters: `content_type`, and those of a request to a tensor model."""

from collections.abc import Mapping
from typing import Any

from phalanx_router.errors import InvalidRequestError, quoted
from phalanx_router.tensor_models.request import TensorRequest

CONTENT_TYPE = "content_type"
# MLServer's names for how a client holds its data. These change no value, unlike base64 and datetime.
_TENSOR_CONTENT_TYPES = ("np", "str")
_REQUEST_CONTENT_TYPES = (*_TENSOR_CONTENT_TYPES, "pd")  # a data frame is an input for each column


def content_type_of(tensor_name: str, given: Any) -> str | None:
    if given is not None and given not in _TENSOR_CONTENT_TYPES:
        raise InvalidRequestError(quoted(tensor_name), "must have np or str as its `content_type`, if any")
    return None if given is None else str(given)


def without_content_type(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if parameters.get(CONTENT_TYPE) not in (None, *_REQUEST_CONTENT_TYPES):
        raise InvalidRequestError(CONTENT_TYPE, "must be np, str or pd")
    return {name: value for name, value in parameters.items() if name != CONTENT_TYPE}


def apply_parameters(request: TensorRequest, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        if name != "timeout":
            raise InvalidRequestError("parameters", f"has `{quoted(name)}`, but a tensor model takes only `timeout`")
        if type(value) is not int or not 0 <= value < 2**64:
            raise InvalidRequestError(name, "must be a number of microseconds, or 0 for none")
        if value:
            request.set_timeout(value / 1e6)
