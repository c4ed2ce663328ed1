"""Phalanx's own gRPC API, `phalanx.v1`."""

from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.native.encoding import ENCODING_SERVICE, TextEncodingService
from phalanx_router.api.native.service import API_NAME, SERVICE, TextGenerationService

PROTOCOL = ApiProtocol(
    name=API_NAME,
    grpc_services=lambda registry, _: {
        SERVICE: TextGenerationService(registry).methods,
        ENCODING_SERVICE: TextEncodingService(registry).methods,
    },
    reflected_services=(SERVICE, ENCODING_SERVICE),
)
