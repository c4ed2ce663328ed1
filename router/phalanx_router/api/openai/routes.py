"""OpenAI's routes and errors."""

import time

from fastapi import APIRouter, Request, Response

from phalanx_router import errors
from phalanx_router.api.exchange import Dialect, Exchange, json_response, registry_of, takes
from phalanx_router.api.openai import chat, completions
from phalanx_router.api.openai.bodies import ChatBody, CompletionBody
from phalanx_router.api.openai.shared import Json, find_model
from phalanx_router.api.tfserving import routes as tfserving
from phalanx_router.model import Model

_INVALID = "invalid_request_error"
_STATUS_TYPE_AND_CODE = {
    errors.InvalidRequestError: (400, _INVALID, None),
    errors.TooLargeError: (413, _INVALID, "request_too_large"),
    errors.UnknownModelError: (404, _INVALID, "model_not_found"),
    errors.OverloadedError: (429, "rate_limit_error", "overloaded"),
    errors.UnavailableError: (503, "server_error", "unavailable"),
}
_STARTED = int(time.time())


def error_body(message: str, kind: str = _INVALID, param: str | None = None, code: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _error_response(error: errors.RequestError) -> Response:
    status, kind, code = errors.look_up(_STATUS_TYPE_AND_CODE, error, (500, "server_error", "generation_failed"))
    param = error.field if isinstance(error, errors.InvalidRequestError) else None
    # The SDK would otherwise send a request that has failed by itself twice more.
    headers = {"x-should-retry": "false"} if status == 500 else None
    return json_response(error_body(str(error), kind, param, code), status, headers)


DIALECT = Dialect("openai", _error_response)
BODIES = (CompletionBody, ChatBody)
router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post("/completions", openapi_extra=takes(CompletionBody))
async def create_completion(request: Request) -> Response:
    """Continue one or more prompts, given as text or token ids."""
    return Exchange(request, DIALECT, completions.complete)


@router.post("/chat/completions", openapi_extra=takes(ChatBody))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation, perhaps with tool calls."""
    return Exchange(request, DIALECT, chat.complete)


@router.get("/models")
async def list_models(request: Request) -> Response:
    registry = registry_of(request)
    registry.find()  # an empty list would look like a server that has finished loading
    cards = [_card(model, name) for model in registry for name in (model.info.model, *model.info.adapters)]
    return json_response({"object": "list", "data": cards})


@router.get("/models/{name:path}")
async def describe_model(request: Request, name: str) -> Response:
    """For a tensor model, this is also TF-Serving's route for the status of its versions."""
    if name in registry_of(request).tensors:
        return json_response(tfserving.status(registry_of(request), name))
    return json_response(_card(find_model(registry_of(request), name), name))


def _card(model: Model, name: str) -> Json:
    is_adapter = name in model.info.adapters
    return {
        "id": name if is_adapter else model.info.model,
        **({"parent": model.info.model} if is_adapter else {}),
        "object": "model",
        "created": _STARTED,
        "owned_by": "phalanx",
        "max_model_len": model.info.max_total_tokens,
    }
