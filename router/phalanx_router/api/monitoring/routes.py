"""The HTTP liveness and readiness probes, and /metrics."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import generate_latest

from phalanx_router.api.common.http import json_response, registry_of
from phalanx_router.api.common.protocol import protocols_of

router = APIRouter(tags=["Server"])


@router.get("/livez", response_class=Response)
async def livez() -> Response:
    """200 as long as the router answers, also while it loads, is full, recovers or drains."""
    return Response()


@router.get("/readyz")
@router.get("/health")
async def readyz(raw_request: Request) -> Response:
    """200 if the server takes requests and its shards pass the liveness check, otherwise 503."""
    if await registry_of(raw_request).is_ready():
        return Response()
    return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)


@router.get("/ping")
async def ping(raw_request: Request) -> Response:
    """As /readyz, with DJL Serving's body. It needs no key, so it calls any model `model`."""
    readiness = await readyz(raw_request)
    return json_response({"model": {"status": "Healthy"}}) if readiness.status_code == 200 else readiness


@router.get("/", include_in_schema=False)
async def root(raw_request: Request) -> Response:
    if (page := raw_request.app.state.home_page) and _is_navigation(raw_request):
        return RedirectResponse(f".{page}")  # relative, for a proxy that adds a prefix
    for protocol in protocols_of(raw_request):
        if protocol.name == raw_request.app.state.dialect and protocol.root_reply is not None:
            return json_response(protocol.root_reply)
    return await readyz(raw_request)


def _is_navigation(raw_request: Request) -> bool:
    """Accept alone would not tell, since Java's client and some uptime monitors also ask for HTML.

    A browser sends Sec-Fetch-Mode only over TLS or to loopback, and the other header over plain HTTP too.
    """
    headers = raw_request.headers
    is_browser = headers.get("sec-fetch-mode") == "navigate" or "upgrade-insecure-requests" in headers
    return is_browser and "text/html" in headers.get("accept", "")


@router.get("/metrics", response_class=Response)
async def metrics(raw_request: Request) -> Response:
    """Prometheus metrics, under Phalanx's names, TGI's and JetStream's."""
    content = generate_latest() + generate_latest(protocols_of(raw_request))
    return Response(content, media_type="text/plain; version=0.0.4")
