"""API key authentication for HTTP and gRPC. It runs before routing, so whatever no protocol opens is closed."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from phalanx_router.api.common.http import json_response
from phalanx_router.api.common.protocol import Protocols
from phalanx_router.serving.auth import REFUSAL, ApiKeys
from phalanx_router.telemetry import metrics, refusals


class HttpAuthMiddleware:
    def __init__(self, app: ASGIApp, keys: ApiKeys, protocols: Protocols) -> None:
        self._app, self._keys, self._protocols = app, keys, protocols

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw_request = Request(scope)
        is_probe = raw_request.method == "GET" and scope["path"] in self._protocols.open_paths
        if is_probe or self._keys.caller(raw_request.headers) is not None:
            await self._app(scope, receive, send)
            return
        metrics.UNAUTHENTICATED.labels("http").inc()
        refusals.MISSING_KEYS.write(raw_request.headers, f"{raw_request.method} {scope['path']}")
        response = json_response(self._protocols.errors_of_path(raw_request).no_key(REFUSAL), 401)
        response.headers.append("www-authenticate", "Bearer")
        # Basic brings up a browser's sign-in box. A page that sends this header asks for the key by itself.
        if "x-api-key" not in raw_request.headers:
            response.headers.append(
                "www-authenticate", 'Basic realm="Phalanx: any name, and an API key as the password"'
            )
        await response(scope, receive, send)


class GrpcAuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys, protocols: Protocols) -> None:
        self._keys, self._protocols = keys, protocols

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        headers = {key: value for key, value in details.invocation_metadata if isinstance(value, str)}
        if details.method in self._protocols.open_methods or self._keys.caller(headers) is not None:
            return await continuation(details)
        metrics.UNAUTHENTICATED.labels("grpc").inc()
        refusals.MISSING_KEYS.write(headers, details.method)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # on the wire, every kind of call is such a stream


async def _refuse(requests: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
