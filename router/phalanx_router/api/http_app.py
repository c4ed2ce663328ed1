"""The HTTP application: every dialect's routes on one port."""

from importlib import resources
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from phalanx import __version__
from phalanx_router.api.exchange import json_response
from phalanx_router.api.openai import routes as openai
from phalanx_router.api.tgi import routes as tgi
from phalanx_router.errors import RequestError
from phalanx_router.options import RouterOptions
from phalanx_router.registry import Registry

_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
)


def new_app(registry: Registry, options: RouterOptions) -> FastAPI:
    app = FastAPI(
        title="Phalanx",
        version=__version__,
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        exception_handlers={RequestError: _refuse, HTTPException: _no_such_route},
        telemetry={
            "tracing": False,
            "metrics": False,
            "logs": False,
            "auto_configure": False,
        },  # calls trace themselves
    )
    app.state.registry, app.state.payload_limit = registry, options.payload_limit
    app.include_router(tgi.router)
    app.include_router(openai.router)
    app.get("/metrics", tags=["Server"], response_class=Response)(metrics)
    app.get("/playground", tags=["Server"], response_class=HTMLResponse)(playground)
    app.openapi = lambda: _openapi(app)  # type: ignore[method-assign]
    if options.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.cors_allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


async def metrics() -> Response:
    """Prometheus metrics, under Phalanx's names and TGI's."""
    return Response(prometheus_client.generate_latest(), media_type="text/plain; version=0.0.4")


def playground() -> Response:
    """A page for trying the model in a browser."""
    page = resources.files(__package__).joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})


def _is_openai(request: Request) -> bool:
    return str(request.scope["path"]).startswith(openai.router.prefix)


async def _refuse(request: Request, error: RequestError) -> Response:
    return (openai.DIALECT if _is_openai(request) else tgi.DIALECT).error_response(error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    body = openai.error_body(error.detail) if _is_openai(request) else {"error": error.detail, "error_type": "route"}
    return json_response(body, error.status_code, error.headers)


def _openapi(app: FastAPI) -> dict[str, Any]:
    """Add the schemas of the request bodies, which FastAPI never sees."""
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    bodies: list[type[BaseModel]] = [*tgi.BODIES, *openai.BODIES]
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return spec
