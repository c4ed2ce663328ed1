"""The routes that belong to no dialect: probes, metrics and the playground."""

from importlib import resources

import prometheus_client
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from phalanx_router.api.common.http import json_response, registry_of

_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
)

monitoring = APIRouter(tags=["Server"])
pages = APIRouter(tags=["Server"])


@monitoring.get("/livez", response_class=Response)
async def livez() -> Response:
    """200 as long as the router answers, also while it loads, is full, recovers or drains."""
    return Response()


@monitoring.get("/readyz")
@monitoring.get("/health")
async def readyz(raw_request: Request) -> Response:
    """200 if the server takes requests and its shards pass the liveness check, otherwise 503."""
    if await registry_of(raw_request).is_ready():
        return Response()
    return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)


@monitoring.get("/ping")
async def ping(raw_request: Request) -> Response:
    """As /readyz, with DJL Serving's body. It needs no key, so it calls any model `model`."""
    readiness = await readyz(raw_request)
    return json_response({"model": {"status": "Healthy"}}) if readiness.status_code == 200 else readiness


@monitoring.get("/", include_in_schema=False)
async def root(raw_request: Request) -> Response:
    if raw_request.app.state.dialect == "jetstream":
        return json_response({"message": "JetStream HTTP Server"})
    return await readyz(raw_request)


@monitoring.get("/metrics", response_class=Response)
async def metrics() -> Response:
    """Prometheus metrics, under Phalanx's names, TGI's and JetStream's."""
    return Response(prometheus_client.generate_latest(), media_type="text/plain; version=0.0.4")


@pages.get("/playground", response_class=HTMLResponse)
def playground() -> Response:
    """A page for trying the model in a browser."""
    page = resources.files(__package__).joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})
