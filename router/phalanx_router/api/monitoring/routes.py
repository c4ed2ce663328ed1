"""The HTTP liveness and readiness probes, and /metrics."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import generate_latest

from phalanx_router.api.common.http import json_response, registry_of
from phalanx_router.api.common.protocol import protocols_of

router = APIRouter(tags=["Server"])

_PING_WAIT_SECONDS = 1.0  # SageMaker gives up after 2
_UNHEALTHY = {"error": "unhealthy", "error_type": "healthcheck"}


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
    return json_response(_UNHEALTHY, 503)


@router.get("/ping")
async def ping(raw_request: Request) -> Response:
    """As /readyz, within 1 s and with DJL Serving's body. It needs no key, so it calls any model `model`."""
    registry = registry_of(raw_request)
    try:
        is_ready = await asyncio.wait_for(registry.is_ready(), _PING_WAIT_SECONDS)
    except TimeoutError:  # only a test prefill that is not yet late is waited for
        is_ready = not registry.is_draining
    return json_response({"model": {"status": "Healthy"}}) if is_ready else json_response(_UNHEALTHY, 503)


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
