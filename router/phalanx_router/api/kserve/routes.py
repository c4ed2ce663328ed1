"""The protocol's HTTP routes."""

import asyncio
import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from phalanx_router.api.exchange import Dialect, Exchange, event, json_response, parse, registry_of, status_of, takes
from phalanx_router.api.kserve import metadata, text
from phalanx_router.api.kserve.bodies import InferBody, Inference, decompressed
from phalanx_router.api.kserve.tensors import Tensor
from phalanx_router.model import Model
from phalanx_router.registry import ONLY_VERSION

# A model's name may have slashes, so the version cannot be a part of the route.
_NameAndVersion = Annotated[str, Path(description="A model or an adapter, perhaps followed by `/versions/1`.")]
_VERSIONED = re.compile(r"(.*)/versions/([^/]+)")


class TritonGenerateBody(BaseModel):
    """Other keys are the model's other inputs, or parameters."""

    model_config = ConfigDict(extra="allow")

    text_input: str = Field(examples=["The capital of France is"])
    id: str | None = None
    parameters: dict[str, Any] | None = Field(default=None, examples=[{"max_tokens": 20, "temperature": 0}])


class _Found(NamedTuple):
    name: str
    model: Model
    adapter: str

    def head(self, request_id: str | None) -> dict[str, str]:
        return {**({"id": request_id} if request_id else {}), "model_name": self.name, "model_version": ONLY_VERSION}


def _find(request: Request, path: str) -> _Found:
    name, version = match.groups() if (match := _VERSIONED.fullmatch(path)) else (path, None)
    return _Found(name, *metadata.find(registry_of(request), name, version))


DIALECT = Dialect("kserve", lambda error: json_response({"error": str(error)}, status_of(error)))
BODIES = (InferBody, TritonGenerateBody)
router = APIRouter(prefix="/v2", tags=["KServe v2 and Triton"])


@router.get("")
async def server_metadata() -> Response:
    return json_response(metadata.SERVER)


@router.get("/health/live")
async def server_live() -> Response:
    """As /livez."""
    return json_response({"live": True})


@router.get("/health/ready")
async def server_ready(request: Request) -> Response:
    """As /readyz."""
    is_ready = await registry_of(request).is_ready()
    return json_response({"ready": is_ready}, 200 if is_ready else 503)


@router.get("/models/{name:path}/ready")
async def model_ready(request: Request, name: _NameAndVersion) -> Response:
    found = _find(request, name)
    is_ready = await found.model.is_ready()
    return json_response({"name": found.name, "ready": is_ready}, 200 if is_ready else 503)


@router.get("/models/{name:path}/config")
async def model_config(request: Request, name: _NameAndVersion) -> Response:
    return json_response(metadata.configuration(_find(request, name).name, text.SIGNATURE))


@router.get("/models/{name:path}")
async def model_metadata(request: Request, name: _NameAndVersion) -> Response:
    return json_response(metadata.of_model(_find(request, name).name, text.SIGNATURE))


@router.post("/models/{name:path}/infer", openapi_extra=takes(InferBody))
async def infer(request: Request, name: _NameAndVersion) -> Response:
    """Generate a whole answer, from and to tensors in JSON or in Triton's binary extension."""
    return Exchange(request, DIALECT, partial(_infer, request, name))


@router.post("/models/{name:path}/generate", openapi_extra=takes(TritonGenerateBody))
async def generate_text(request: Request, name: _NameAndVersion) -> Response:
    """Generate a whole answer, with each input and output as a plain JSON value."""
    return Exchange(request, DIALECT, partial(_generate, request, name, False))


@router.post("/models/{name:path}/generate_stream", openapi_extra=takes(TritonGenerateBody))
async def generate_text_stream(request: Request, name: _NameAndVersion) -> Response:
    """The same as server-sent events: the text's pieces if `stream` is true, and otherwise one event."""
    return Exchange(request, DIALECT, partial(_generate, request, name, True))


async def _read(request: Request, exchange: Exchange) -> bytes:
    return decompressed(await exchange.read_bytes(), request.headers, request.app.state.payload_limit)


async def _infer(request: Request, path: str, exchange: Exchange) -> Response:
    inference = Inference(await _read(request, exchange), request.headers)
    found = _find(request, path)
    inputs = text.SIGNATURE.read(inference.inputs())
    outputs = text.SIGNATURE.check_outputs(output.name for output in inference.body.outputs)
    asked = text.read(text.values_of(inputs), inference.parameters, may_stream=False)
    generation = text.Generation(exchange.call, asked, outputs)
    await generation.submit(found.model, found.adapter)
    return await asyncio.to_thread(inference.response, found.head(inference.body.id), await generation.whole())


async def _generate(request: Request, path: str, as_events: bool, exchange: Exchange) -> Response | None:
    body = parse(TritonGenerateBody, await _read(request, exchange))
    found = _find(request, path)
    asked = text.read({"text_input": body.text_input, **(body.model_extra or {})}, body.parameters or {}, as_events)
    generation = text.Generation(exchange.call, asked)
    await generation.submit(found.model, found.adapter)

    def reply(tensors: Sequence[Tensor]) -> dict[str, Any]:
        values = {each.name: each.values[0] if len(each.values) == 1 else each.values for each in tensors}
        return found.head(body.id) | values

    if not as_events:
        return json_response(reply(await generation.whole()))
    await exchange.start_stream()
    await generation.stream(lambda tensors: exchange.write([event(reply(tensors))]), exchange.keep_alive)
    return None
