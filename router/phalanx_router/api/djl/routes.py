"""DJL Serving's routes, and SageMaker's, which answer in the dialect that --dialect chooses."""

import asyncio
import re
from functools import partial
from itertools import count
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from phalanx_router.api.common.http import Dialect, Exchange, event, json_response, registry_of, takes
from phalanx_router.api.djl import framing, management, replies
from phalanx_router.api.djl.bodies import LmiBody, submit
from phalanx_router.api.openai import chat, completions
from phalanx_router.api.openai.bodies import ChatBody, CompletionBody
from phalanx_router.api.tgi import routes as tgi
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.lifecycle.registry import Registry

Body = TypeVar("Body", ChatBody, CompletionBody)

DIALECT = Dialect("djl", replies.error_response, replies.failed_line)
BODIES = (LmiBody, management.LoadBody)
router = APIRouter(tags=["DJL Serving and SageMaker"])
router.include_router(management.router)


class _Kind(BaseModel):
    """The keys that make a body OpenAI's."""

    messages: Any = None
    prompt: Any = None


@router.post("/invocations", openapi_extra=takes(LmiBody))
@router.post("/endpoints/{endpoint}/invocations", include_in_schema=False)  # where AWS's SDKs send it
async def invoke(raw_request: Request) -> Response:
    """As /predictions, or as TGI's POST /, by --dialect. A body with `messages` or `prompt` is OpenAI's."""
    name = raw_request.query_params.get("model_name", "")
    if raw_request.app.state.dialect.startswith("djl"):
        return await predict(raw_request, name)
    return Exchange(raw_request, tgi.DIALECT, partial(_answer, raw_request=raw_request, name=name, is_lmi=False))


@router.post("/endpoints/{endpoint}/invocations-response-stream", include_in_schema=False)
async def invoke_with_response_stream(raw_request: Request) -> Response:
    return framing.as_payload_parts(await invoke(raw_request))


@router.post("/predictions/{name:path}", openapi_extra=takes(LmiBody))
@router.post("/models/{name:path}/invoke", include_in_schema=False)
async def predict(raw_request: Request, name: str) -> Response:
    """Generate an answer, whole or as JSON lines. A body with `messages` or `prompt` is OpenAI's."""
    exchange = Exchange(raw_request, DIALECT, partial(_answer, raw_request=raw_request, name=name, is_lmi=True))
    return exchange if _replies_as_tgi(raw_request) else framing.as_json_lines(exchange)


@router.get("/models")
async def list_models(raw_request: Request) -> Response:
    registry = registry_of(raw_request)
    if registry.expects_language_model:
        registry.find()  # a list without it would look like a server that has finished loading
    cards = [{**_card(model), "status": "READY"} for model in registry]
    return json_response({"models": cards + [management.card(model) for model in registry.tensors]})


@router.get("/models/{name:path}")
async def describe_model(raw_request: Request, name: str) -> Response:
    registry, (first, _, version) = registry_of(raw_request), name.partition("/")
    is_language_model = any(name in model.names for model in registry)  # whose name may have a slash
    if not is_language_model and (first in registry.tensors or not registry.expects_language_model):
        return json_response(management.description(registry.tensors.model(first), version))
    model, _ = _find(registry, name)
    card = _card(model) | {
        "batchSize": model.options.max_batch_size,
        "queueSize": model.options.max_concurrent_requests,
        "status": "Healthy" if await model.is_ready() else "Unhealthy",
    }
    return json_response([{"workflowName": card["modelName"], "models": [card]}])


def _card(model: LanguageModel) -> dict[str, Any]:
    return {"modelName": _djl_name(model), "modelUrl": model.info.model_id}


def _djl_name(model: LanguageModel) -> str:
    return re.sub(r"\W", "_", model.info.model)


def _find(registry: Registry, path: str) -> tuple[LanguageModel, str]:
    """The model, and the adapter if the path names one. A name may have slashes, and a version may follow it."""
    named = {
        name: model
        for model in reversed(list(registry))
        for name in ("model", _djl_name(model), *model.names, *model.info.adapters)
    }
    name, _, version = (path, "", "") if path in named else path.rpartition("/")
    model = registry.find(named[name].info.model, version) if name in named else registry.find(path)
    return model, name if name in model.info.adapters else ""


def _replies_as_tgi(raw_request: Request) -> bool:
    return bool(raw_request.app.state.dialect == "djl-tgi")


def _adapter_beside_the_body(raw_request: Request) -> str:
    attribute = re.search(
        r"(?:^|[;,])\s*adapter=([^;,]*)", raw_request.headers.get("x-amzn-sagemaker-custom-attributes", "")
    )
    named = raw_request.query_params.get("adapter") or raw_request.headers.get("x-amzn-sagemaker-adapter-identifier")
    return named or (attribute[1].strip() if attribute else "")


async def _answer(exchange: Exchange, raw_request: Request, name: str, is_lmi: bool) -> Response | None:
    kind = await exchange.read(_Kind)
    model, adapter = _find(exchange.registry, name)
    adapter = adapter or _adapter_beside_the_body(raw_request)
    if kind.messages is not None:
        return await chat.answer(exchange, _addressed(await exchange.read(ChatBody), model, adapter))
    if kind.prompt is not None:
        return await completions.answer(exchange, _addressed(await exchange.read(CompletionBody), model, adapter))
    if is_lmi:
        return await _generate(exchange, model, adapter, _replies_as_tgi(raw_request))
    return await tgi.answer(exchange, stream=None, adapter=adapter)


def _addressed(body: Body, model: LanguageModel, adapter: str) -> Body:
    """The route has chosen the model. The body's `model`, which is often an endpoint's name, can choose an adapter."""
    is_adapter = body.model in model.info.adapters
    return body.model_copy(update={"model": adapter or (body.model if is_adapter else model.info.model)})


async def _generate(exchange: Exchange, model: LanguageModel, adapter: str, as_tgi: bool) -> Response | None:
    body, request = await exchange.read(LmiBody), exchange.request
    given = body.parameters
    with_details = given.decoder_input_details or (as_tgi if given.details is None else given.details)
    form = (given.return_full_text, with_details, as_tgi)
    await submit(request, model, body, adapter, as_tgi)
    if body.is_streamed:
        await exchange.start_stream()
        indices = count(1)
        async for deltas in request.stream(exchange.keep_alive):
            await exchange.write(
                event(replies.line(request, next(indices), delta, body.prompts[0], *form)) for delta in deltas
            )
        return None
    await request.finish()
    results = await asyncio.to_thread(replies.results, request, body.prompts, *form)
    return json_response(results if as_tgi or isinstance(body.inputs, list) else results[0])
