"""Requiring an API key in front of the routing, so that whatever is not listed here is closed."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from phalanx_router.serving.auth import REFUSAL, ApiKeys
from phalanx_router.telemetry import metrics

OPEN_PATHS = frozenset({"/", "/health", "/livez", "/ping", "/readyz"})  # for GET only
OPEN_PATHS |= {"/v1/health", "/v2/health/live", "/v2/health/ready"}
OPEN_METHODS = frozenset(f"/grpc.health.v1.Health/{name}" for name in ("Check", "List", "Watch"))
OPEN_METHODS |= {"/jetstream_proto.Orchestrator/HealthCheck"}
OPEN_METHODS |= {f"/inference.GRPCInferenceService/{name}" for name in ("ServerLive", "ServerReady")}


class HttpAuthMiddleware:
    def __init__(self, app: ASGIApp, keys: ApiKeys, refusal: Callable[[Request], Response]) -> None:
        self._app, self._keys, self._refusal = app, keys, refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw_request = Request(scope)
        is_probe = raw_request.method == "GET" and scope["path"] in OPEN_PATHS
        if is_probe or self._keys.caller(raw_request.headers) is not None:
            await self._app(scope, receive, send)
            return
        metrics.UNAUTHENTICATED.labels("http").inc()
        response = self._refusal(raw_request)
        for challenge in ("Bearer", 'Basic realm="Phalanx: any name, and an API key as the password"'):
            response.headers.append("www-authenticate", challenge)
        await response(scope, receive, send)


class GrpcAuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        headers = {key: value for key, value in details.invocation_metadata if isinstance(value, str)}
        if details.method in OPEN_METHODS or self._keys.caller(headers) is not None:
            return await continuation(details)
        metrics.UNAUTHENTICATED.labels("grpc").inc()
        return grpc.stream_stream_rpc_method_handler(_refuse)  # on the wire, every kind of call is such a stream


async def _refuse(requests: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
