"""The API of Google's JetStream."""

from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.jetstream import routes
from phalanx_router.api.jetstream.metrics import JetStreamMetrics
from phalanx_router.api.jetstream.service import API_NAME, SERVICE, OrchestratorService

PROTOCOL = ApiProtocol(
    name=API_NAME,
    router=routes.router,
    bodies=(routes.DecodeBody,),
    errors=ErrorFormat(routes.error_response, frame=bytes),
    open_paths=("/v1/health",),
    grpc_services=lambda registry, _: {SERVICE: OrchestratorService(registry).methods},
    open_methods=(f"/{SERVICE}/HealthCheck",),
    collectors=(JetStreamMetrics(),),
    root_reply={"message": "JetStream HTTP Server"},
)
