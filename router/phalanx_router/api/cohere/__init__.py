"""The rerank APIs of Cohere and Jina, which share their routes."""

from phalanx_router.api.cohere import rerank
from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.protocol import ApiProtocol

PROTOCOL = ApiProtocol(
    name="cohere", router=rerank.router, bodies=(rerank.RerankBody,), errors=ErrorFormat(rerank.error_response)
)
