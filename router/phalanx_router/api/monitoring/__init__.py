"""Health probes and Prometheus metrics."""

from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.monitoring import grpc_health, routes

PROTOCOL = ApiProtocol(
    name="monitoring",
    router=routes.router,
    open_paths=("/", "/health", "/livez", "/ping", "/readyz"),
    is_on_prometheus_port=True,
    add_servicer=grpc_health.add_to_server,
    reflected_services=(grpc_health.SERVICE,),
    open_methods=tuple(f"/{grpc_health.SERVICE}/{name}" for name in ("Check", "List", "Watch")),
)
