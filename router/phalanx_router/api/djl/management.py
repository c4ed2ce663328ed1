"""DJL Serving's routes that load and unload models, and its descriptions of tensor models."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from phalanx_router.api.common.http import json_response, parse, read_body, takes
from phalanx_router.errors import GenerationError, InvalidRequestError
from phalanx_router.lifecycle.served_model import State
from phalanx_router.tensor_models.repository import Repository
from phalanx_router.tensor_models.tensor_model import TensorModel

router = APIRouter()

_SWITCHED_OFF = "models are loaded and unloaded on request only with --model-repository and --model-management"
_HEALTH_OF_STATE = {State.LOADING: "Loading", State.AVAILABLE: "Healthy", State.UNLOADING: "Unloading"}


class LoadBody(BaseModel):
    """The same may be given in the query."""

    model_config = ConfigDict(extra="forbid")

    url: str
    model_name: str | None = None
    synchronous: bool = True


@router.post("/models", openapi_extra=takes(LoadBody))
async def load_model(raw_request: Request) -> Response:
    """Load a model of the repository, or look at its directory again. Needs --model-management."""
    if (repository := _managed_repository(raw_request)) is None:
        return _switched_off()
    query = dict(raw_request.query_params)
    body = parse(LoadBody, query) if query else await read_body(raw_request, LoadBody)
    name = _name_in(repository.options.directory, body.url)
    if body.model_name not in (None, name):
        raise InvalidRequestError("model_name", "must be the name of the model's directory")
    model = await repository.load(name)
    if not body.synchronous:
        return json_response({"status": f'Model "{name}" registration scheduled.'}, 202)
    await repository.wait_until_loaded(model)
    if model.problem:
        serving = f"; version {model.default.version} serves" if model.default else ""
        raise GenerationError(f"{name} did not load: {model.problem}{serving}")
    return json_response({"status": f'Model "{name}" registered.'})


@router.delete("/models/{name}")
async def unload_model(raw_request: Request, name: str) -> Response:
    """Unload a model of the repository until it is loaded again. Needs --model-management."""
    if (repository := _managed_repository(raw_request)) is None:
        return _switched_off()
    repository.unload(name)
    return json_response({"status": f'Model "{name}" unregistered'})


def card(model: TensorModel) -> dict[str, Any]:
    status = "READY" if model.default else "PENDING" if model.is_loading else "FAILED"
    return _card(model, model.default.version if model.default else None, status, model.problem)


def description(model: TensorModel, version: str) -> list[Any]:
    """An entry for each version that is known, or for the one asked for."""
    statuses = [each for each in model.statuses() if version in ("", str(each.number))]
    if version and not statuses:
        model.find(version)
    serving = {each.version: each for each in model.available}
    cards = []
    for number, state, error in statuses:
        cards.append(_card(model, number, _HEALTH_OF_STATE.get(state, "Failed" if error else "Unloaded"), error))
        if loaded := serving.get(number):
            cards[-1] |= {"batchSize": loaded.max_batch_rows or 1, "queueSize": loaded.config.max_queue_size}
    return [
        {"workflowName": model.name, "models": [each]} for each in cards or [_card(model, None, "Failed", model.error)]
    ]


def _card(model: TensorModel, number: int | None, status: str, error: str) -> dict[str, Any]:
    extras = {"version": "" if number is None else str(number), "error": error}
    return {"modelName": model.name, "modelUrl": model.name, "status": status} | {k: v for k, v in extras.items() if v}


def _managed_repository(raw_request: Request) -> Repository | None:
    repository: Repository | None = raw_request.app.state.repository
    return repository if repository and repository.options.model_management else None


def _switched_off() -> Response:
    return json_response({"code": 403, "type": "ForbiddenException", "message": _SWITCHED_OFF}, 403)


def _name_in(repository: Path, url: str) -> str:
    """The text only ever selects among the directories that a scan finds. A link out of the repository is refused."""
    path = unquote(url.removeprefix("file:").removeprefix("//")) if url.startswith("file:") else url
    root = repository.resolve()
    name = path.removeprefix(f"{repository}/").removeprefix(f"{root}/").removesuffix("/")
    is_plain = name.isprintable() and "/" not in name and name[:1] not in ("", ".")
    if not is_plain or not Path(os.path.realpath(root / name)).is_relative_to(root):
        raise InvalidRequestError("url", "must be the name or path of a directory inside --model-repository")
    return name
