"""TensorFlow Serving's gRPC and REST APIs, for the tensor models."""

from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.tfserving import routes
from phalanx_router.api.tfserving.bodies import ClassifyBody, PredictBody, RegressBody
from phalanx_router.api.tfserving.service import API_NAME, ServingServices

PROTOCOL = ApiProtocol(
    name=API_NAME,
    router=routes.router,
    bodies=(PredictBody, ClassifyBody, RegressBody),
    claimed_paths=r"/v1/models/.*(:(predict|classify|regress)|/metadata|/(versions|labels)/[^/]+)",
    grpc_services=lambda registry, _: ServingServices(registry).by_name,
    model_fields=routes.model_fields,
)
