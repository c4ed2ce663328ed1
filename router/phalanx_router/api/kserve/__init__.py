"""The KServe v2 inference protocol, with the extensions of NVIDIA's Triton server."""

from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.kserve import routes
from phalanx_router.api.kserve.bodies import InferBody
from phalanx_router.api.kserve.service import API_NAME, SERVICE, InferenceService

PROTOCOL = ApiProtocol(
    name=API_NAME,
    router=routes.router,
    bodies=(InferBody, routes.TritonGenerateBody),
    open_paths=("/v2/health/live", "/v2/health/ready"),
    grpc_services=lambda registry, options: {
        SERVICE: InferenceService(registry, options.max_requests_per_stream).methods
    },
    open_methods=(f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady"),
)
