"""KServe v2's request parameters for a tensor model."""

from collections.abc import Mapping
from typing import Any

from phalanx_router.errors import InvalidRequestError, quoted
from phalanx_router.tensor_models.request import TensorRequest


def apply_parameters(request: TensorRequest, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        if name != "timeout":
            raise InvalidRequestError("parameters", f"has `{quoted(name)}`, but a tensor model takes only `timeout`")
        if type(value) is not int or not 0 <= value < 2**64:
            raise InvalidRequestError(name, "must be a number of microseconds, or 0 for none")
        if value:
            request.set_timeout(value / 1e6)
