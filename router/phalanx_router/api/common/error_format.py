"""How a protocol writes errors over HTTP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from phalanx_router.api.common.http import Json, json_response
from phalanx_router.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    TooLargeError,
    UnavailableError,
    UnknownModelError,
    look_up,
)

_STATUS_OF_ERROR = {
    InvalidRequestError: 400,
    UnknownModelError: 404,
    TooLargeError: 413,
    OverloadedError: 429,
    UnavailableError: 503,
}


@dataclass(frozen=True)
class ErrorFormat:
    response: Callable[[RequestError], Response]  # its body is also the event that ends a failed stream
    event: Callable[[RequestError], Any] | None = None  # unless this gives another
    frame: Callable[[bytes], bytes] = lambda body: b"data: " + body + b"\n\n"  # of that event
    # The bodies for a request that reaches no route, from the message: 404 or 405, and 401.
    no_route: Callable[[str], Json] = lambda message: {"error": message, "error_type": "route"}
    no_key: Callable[[str], Json] = lambda message: {"error": message, "error_type": "authentication"}


def status_of(error: RequestError) -> int:
    """For the protocols that have no statuses of their own."""
    return look_up(_STATUS_OF_ERROR, error, 500)


PLAIN_ERRORS = ErrorFormat(lambda error: json_response({"error": str(error)}, status_of(error)))
