"""Anthropic's error objects, with their statuses."""

from functools import partial

from fastapi import Response

from phalanx_router import errors
from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.http import Json, json_response

_RETRY = {"retry-after": str(errors.RETRY_AFTER_SECONDS)}
_STATUS_TYPE_AND_HEADERS: dict[type[errors.RequestError], tuple[int, str, dict[str, str]]] = {
    errors.InvalidRequestError: (400, "invalid_request_error", {}),
    errors.UnknownModelError: (404, "not_found_error", {}),
    errors.TooLargeError: (413, "request_too_large", {}),
    errors.UnavailableError: (503, "api_error", _RETRY),
    errors.OverloadedError: (529, "overloaded_error", _RETRY),
}
# The SDK would otherwise send a request that has failed by itself twice more.
_FAILED = (500, "api_error", {"x-should-retry": "false"})
_NO_THREADS = {"error_code": "thread_unsupported_request", "unsupported": []}


class ThreadUnsupportedError(errors.InvalidRequestError):
    """The SDK's tool runner asks for a thread by default. Given this error's code, it goes on without one."""

    def __init__(self) -> None:
        super().__init__("thread", "is not supported: send the whole conversation in each request")


def _error_body(kind: str, message: str, **more: Json) -> Json:
    return {"type": "error", "error": {"type": kind, "message": message, **more}}


def _message(error: errors.RequestError) -> str:
    if isinstance(error, errors.ContextOverflowError):  # clients know it by these words, and read the counts
        return f"prompt is too long: {error.input_tokens + error.new_tokens} tokens > {error.limit} maximum"
    return str(error)


def _error_response(error: errors.RequestError) -> Response:
    status, kind, headers = errors.look_up(_STATUS_TYPE_AND_HEADERS, error, _FAILED)
    more = {"details": _NO_THREADS} if isinstance(error, ThreadUnsupportedError) else {}
    return json_response(_error_body(kind, _message(error), **more), status, headers)


ERRORS = ErrorFormat(
    _error_response,
    frame=lambda body: b"event: error\ndata: " + body + b"\n\n",
    no_route=partial(_error_body, "not_found_error"),
    no_key=partial(_error_body, "authentication_error"),
)
