"""The standard gRPC health service, answered by the liveness check."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from grpc_health.v1 import health_pb2 as pb
from grpc_health.v1 import health_pb2_grpc

from phalanx_router.lifecycle.registry import Registry

SERVICE = pb.DESCRIPTOR.services_by_name["Health"].full_name
_WATCH_INTERVAL_SECONDS = 0.25
_Reply = pb.HealthCheckResponse


def add_to_server(server: grpc.aio.Server, registry: Registry, service_names: Collection[str]) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(registry, service_names), server)  # type: ignore[arg-type]


class HealthService:
    def __init__(self, registry: Registry, service_names: Collection[str]) -> None:
        self._registry = registry
        self._names = {"", *service_names}

    async def Check(self, message: pb.HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]) -> _Reply:
        if message.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return await self._status(message.service)

    async def List(self, message: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        """Only recent releases of the health package have this method and its messages."""
        status = await self._status("")
        return pb.HealthListResponse(statuses=dict.fromkeys(self._names, status))  # type: ignore[attr-defined]

    async def Watch(
        self, message: pb.HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[_Reply]:
        sent = None
        while True:
            if (reply := await self._status(message.service)) != sent:
                yield (sent := reply)
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)

    async def _status(self, service: str) -> _Reply:
        if service not in self._names:
            return _Reply(status=_Reply.SERVICE_UNKNOWN)
        return _Reply(status=_Reply.SERVING if await self._registry.is_ready() else _Reply.NOT_SERVING)
