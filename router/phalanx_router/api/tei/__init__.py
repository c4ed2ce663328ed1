"""The API of Hugging Face's Text Embeddings Inference, and the bodies of its pipelines for the same tasks."""

from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.tei import bodies, routes

PROTOCOL = ApiProtocol(
    name="tei",
    router=routes.router,
    bodies=(bodies.EmbedBody, bodies.SimilarityBody, bodies.RankTextsBody, bodies.PredictTextsBody),
    errors=ErrorFormat(routes.error_response),
    without_generation={"/": routes.answer_by_task, "/info": routes.info},
)
