"""OpenAI's errors, with those for a response or an item that is not in the store."""

from dataclasses import replace

import pydantic_core
from fastapi import Response

from phalanx_router.api.common import openai_errors
from phalanx_router.api.common.http import Json, json_response
from phalanx_router.errors import InvalidRequestError, RequestError, quoted


class NotStoredError(InvalidRequestError):
    def __init__(self, field: str, missing_id: str) -> None:
        super().__init__(
            field,
            f"needs '{quoted(missing_id)}', which was not found: it was not stored with this API key, was deleted, or "
            "was forgotten at a restart or to make room (--response-store-bytes). Send the whole history in `input`",
        )


def error_object(error: RequestError) -> Json:
    described: Json = pydantic_core.from_json(bytes(openai_errors.ERRORS.response(error).body))["error"]
    return described


def _error_response(error: RequestError) -> Response:
    if not isinstance(error, NotStoredError):
        return openai_errors.ERRORS.response(error)
    if error.field == "previous_response_id":
        return json_response({"error": error_object(error) | {"code": "previous_response_not_found"}}, 400)
    return json_response({"error": error_object(error) | {"code": "not_found"}}, 404)


# A failed stream's last events are numbered, so its writer sends them.
ERRORS = replace(openai_errors.ERRORS, response=_error_response, frame=lambda body: b"")
