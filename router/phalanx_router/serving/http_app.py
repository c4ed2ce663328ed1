"""The HTTP application: every dialect's routes on one port."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from phalanx import __version__
from phalanx_router.api.common.http import json_response, plain_error
from phalanx_router.api.djl import routes as djl
from phalanx_router.api.jetstream import routes as jetstream
from phalanx_router.api.kserve import routes as kserve
from phalanx_router.api.monitoring import routes as server_routes
from phalanx_router.api.openai import routes as openai
from phalanx_router.api.tfserving import routes as tfserving
from phalanx_router.api.tgi import routes as tgi
from phalanx_router.errors import RequestError
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.options import RouterOptions
from phalanx_router.serving.auth import REFUSAL, ApiKeys
from phalanx_router.serving.auth_middleware import HttpAuthMiddleware

_DIALECTS = (tgi, tfserving, openai, djl, jetstream, kserve)  # OpenAI's /v1/models/NAME would match TF-Serving's routes
_NO_TELEMETRY: Any = {
    "tracing": False,
    "metrics": False,
    "logs": False,
    "auto_configure": False,
}  # calls trace themselves


def new_monitoring_app(registry: Registry, keys: ApiKeys) -> FastAPI:
    """Only the probes and the metrics."""
    return _authenticated_app(registry, keys, openapi_url=None)


def new_app(registry: Registry, keys: ApiKeys, options: RouterOptions) -> FastAPI:
    app = _authenticated_app(registry, keys, openapi_url="/api-doc/openapi.json")
    app.state.payload_limit, app.state.dialect = options.payload_limit, options.dialect
    for dialect in _DIALECTS:
        app.include_router(dialect.router)
    app.include_router(server_routes.pages)
    app.openapi = lambda: _openapi(app)  # type: ignore[method-assign]
    # Added last, so that it is outside the guard: a browser's preflight carries no key.
    if options.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def _authenticated_app(registry: Registry, keys: ApiKeys, openapi_url: str | None) -> FastAPI:
    app = FastAPI(
        title="Phalanx",
        version=__version__,
        openapi_url=openapi_url,
        redoc_url=None,
        exception_handlers={RequestError: _refuse, HTTPException: _no_such_route},
        telemetry=_NO_TELEMETRY,
    )
    app.state.registry, app.state.dialect = registry, "tgi"
    app.include_router(server_routes.monitoring)
    if keys:
        app.add_middleware(HttpAuthMiddleware, keys=keys, refusal=_no_key)
    return app


def _is_openai(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith(openai.router.prefix) and not tfserving.owns(path)


async def _refuse(request: Request, error: RequestError) -> Response:
    if request.scope["path"].startswith("/models"):
        return djl.DIALECT.error_response(error)
    if request.scope["path"].startswith(kserve.router.prefix) or tfserving.owns(request.scope["path"]):
        return plain_error(error)
    return (openai.DIALECT if _is_openai(request) else tgi.DIALECT).error_response(error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    body = openai.error_body(error.detail) if _is_openai(request) else {"error": error.detail, "error_type": "route"}
    return json_response(body, error.status_code, error.headers)


def _no_key(request: Request) -> Response:
    if _is_openai(request):
        return json_response(openai.error_body(REFUSAL, code="invalid_api_key"), 401)
    return json_response({"error": REFUSAL, "error_type": "authentication"}, 401)


def _openapi(app: FastAPI) -> dict[str, Any]:
    """Add the schemas of the request bodies, which FastAPI never sees."""
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    bodies: list[type[BaseModel]] = [body for dialect in _DIALECTS for body in dialect.BODIES]
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return spec
