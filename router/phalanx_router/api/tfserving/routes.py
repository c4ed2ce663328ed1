"""TF-Serving's REST routes. `GET /v1/models/NAME` is shared, and gets its part from `model_fields`."""

import re
from functools import partial
from typing import Annotated, Any

import pydantic_core
from fastapi import APIRouter, Path, Request, Response
from google.protobuf.json_format import MessageToDict

from phalanx.internal import tfserving_pb2 as pb
from phalanx.internal.tensors import Arrays
from phalanx_router.api.common.compression import compressed_response, read_decompressed
from phalanx_router.api.common.exchange import TensorExchange
from phalanx_router.api.common.http import Json, json_response, parse, registry_of, takes
from phalanx_router.api.common.tensors import aside_if_large, size_of
from phalanx_router.api.tfserving import models
from phalanx_router.api.tfserving.bodies import ClassifyBody, PredictBody, RegressBody
from phalanx_router.errors import InvalidRequestError
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.tensor_models.scan import version_number
from phalanx_router.tensor_models.tensor_model import TENSORS

_Model = Annotated[str, Path(description="A tensor model, perhaps followed by `/versions/N`.")]
_CHOSEN = re.compile(r"(.*)/(versions|labels)/([^/]+)")
_as_json = partial(MessageToDict, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

router = APIRouter(prefix="/v1/models", tags=["TF-Serving"])


def model_fields(registry: Registry, name: str) -> Json:
    """The status of a tensor model's versions."""
    return _status(registry, name) if registry.has(TENSORS, name) else {}


def _status(registry: Registry, path: str) -> dict[str, Any]:
    return _as_json(models.status(registry, *_name_and_version(path)))


@router.post("/{name:path}:predict", openapi_extra=takes(PredictBody))
async def predict(raw_request: Request, name: _Model) -> Response:
    """Run a model on rows or columns. Binary strings are `{"b64": ...}`."""
    return TensorExchange(raw_request, partial(_run, name, PredictBody))


@router.post("/{name:path}:classify", openapi_extra=takes(ClassifyBody))
async def classify(raw_request: Request, name: _Model) -> Response:
    """Give each example its labels and scores."""
    return TensorExchange(raw_request, partial(_run, name, ClassifyBody))


@router.post("/{name:path}:regress", openapi_extra=takes(RegressBody))
async def regress(raw_request: Request, name: _Model) -> Response:
    """Give each example one value."""
    return TensorExchange(raw_request, partial(_run, name, RegressBody))


@router.get("/{name:path}/metadata")
async def model_signatures(raw_request: Request, name: _Model) -> Response:
    version = registry_of(raw_request).find(TENSORS, *_name_and_version(name))
    spec, signatures = models.spec_of(version, signature_name=""), models.signatures(version)
    return json_response({"model_spec": _as_json(spec), "metadata": {"signature_def": _as_json(signatures)}})


@router.get("/{name}/versions/{version}")
async def version_status(raw_request: Request, name: str, version: str) -> Response:
    return json_response(_status(registry_of(raw_request), f"{name}/versions/{version}"))


@router.get("/{name}/labels/{label}", include_in_schema=False)
async def label_status(raw_request: Request, name: str, label: str) -> Response:
    return json_response(_status(registry_of(raw_request), f"{name}/labels/{label}"))


def _name_and_version(path: str) -> tuple[str, int | None]:
    name, kind, choice = match.groups() if (match := _CHOSEN.fullmatch(path)) else (path, "", "")
    spec = pb.ModelSpec(name=name)
    if kind == "labels":
        spec.version_label = choice
    elif kind:
        if (number := version_number(choice)) is None:
            raise InvalidRequestError("version", "must be a number")
        spec.version.value = number
    return models.name_and_version(spec)


async def _run(path: str, kind: type[PredictBody | ClassifyBody | RegressBody], exchange: TensorExchange) -> Response:
    def respond(outputs: Arrays) -> Response:
        json = pydantic_core.to_json(body.reply(request, outputs))
        return compressed_response(exchange.raw_request.headers, json, "application/json")

    request, content = exchange.request, await read_decompressed(exchange)
    request.use(exchange.registry, *_name_and_version(path))
    body = await aside_if_large(len(content), parse, kind, content)
    models.check_signature_name(body.signature_name)
    outputs = await request.infer(await aside_if_large(len(content), body.arrays, request))
    return await aside_if_large(size_of(outputs), respond, outputs)
