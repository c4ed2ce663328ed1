"""The API of Hugging Face's Text Generation Inference."""

from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.tgi import routes
from phalanx_router.api.tgi.bodies import CompatBody, GenerateBody, VertexBody
from phalanx_router.api.tgi.metrics import TgiMetrics

PROTOCOL = ApiProtocol(
    name="tgi",
    router=routes.router,
    bodies=(GenerateBody, CompatBody, VertexBody),
    errors=ErrorFormat(routes.error_response),
    collectors=(TgiMetrics(),),
    body_handlers={"inputs": routes.invoke},
    tokenize_handlers={"inputs": routes.tokenize_inputs},
)
