"""JetStream's gRPC service."""

from functools import partial

import grpc

from phalanx.internal import jetstream_pb2 as pb
from phalanx_router.api.common.grpc import Context, Methods, method, text_call, write
from phalanx_router.api.jetstream import decoding
from phalanx_router.lifecycle.registry import Registry


class OrchestratorService:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.methods: Methods = {
            "Decode": method(self._decode, pb.DecodeRequest, grpc.unary_stream_rpc_method_handler),
            "HealthCheck": method(self._check_health, pb.HealthCheckRequest),
        }

    async def _decode(self, request: pb.DecodeRequest, context: Context) -> None:
        with text_call("jetstream", context) as call:
            await decoding.submit(call, self._registry.find(), request)
            await decoding.stream(call, request, partial(write, context))

    async def _check_health(self, request: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(is_live=await self._registry.is_ready())
