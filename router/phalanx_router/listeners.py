"""The router's public ports."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import grpc
import prometheus_client
import uvicorn
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phalanx.v1 import generation_pb2, generation_pb2_grpc
from phalanx_router.api.grpc_generation import TextGenerationService
from phalanx_router.api.grpc_health import HealthService
from phalanx_router.api.http_app import new_app
from phalanx_router.options import RouterOptions
from phalanx_router.ports import bind, host_and_port
from phalanx_router.registry import Registry

# By the time the listeners stop, every request has its answer or its error, and only has to be written out.
_FAREWELL_SECONDS = 1


@asynccontextmanager
async def listening(registry: Registry, options: RouterOptions) -> AsyncIterator[dict[str, int]]:
    """Yields the port that each listener got."""
    async with AsyncExitStack() as stack:
        ports = {
            "port": await stack.enter_async_context(_http(registry, options)),
            "grpc_port": await stack.enter_async_context(_grpc(registry, options)),
        }
        if options.prometheus_port is not None:
            bind(options.hostname, options.prometheus_port, "--prometheus-port").close()
            server, _ = prometheus_client.start_http_server(options.prometheus_port, options.hostname)
            stack.callback(server.server_close)
            ports["prometheus_port"] = server.server_port
        yield ports


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the router drains first, and then stops its listeners


@asynccontextmanager
async def _http(registry: Registry, options: RouterOptions) -> AsyncIterator[int]:
    config = uvicorn.Config(
        new_app(registry, options),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        # Longer than clients and load balancers keep an idle connection, or they would reuse one as it closes.
        timeout_keep_alive=650,
        timeout_graceful_shutdown=_FAREWELL_SECONDS,
    )
    server = _HttpServer(config)
    listener = bind(options.hostname, options.port, "--port")
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        await serving


@asynccontextmanager
async def _grpc(registry: Registry, options: RouterOptions) -> AsyncIterator[int]:
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # or two servers would share a port in silence
            ("grpc.max_receive_message_length", options.payload_limit),
            # gRPC cancels calls at random once a thousand await their handler. Refusing is the router's job.
            ("grpc.server.max_pending_requests", 1 << 20),
            ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
        ]
    )
    name = generation_pb2.DESCRIPTOR.services_by_name["TextGeneration"].full_name
    generation_pb2_grpc.add_TextGenerationServicer_to_server(TextGenerationService(registry), server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(registry, [name]), server)  # type: ignore[arg-type]
    health_name = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
    reflection.enable_server_reflection([name, health_name, reflection.SERVICE_NAME], server)
    # gRPC would not say why it cannot bind.
    bind(options.hostname, options.grpc_port, "--grpc-port").close()
    port = server.add_insecure_port(host_and_port(options.hostname, options.grpc_port))
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_FAREWELL_SECONDS)
