"""Embeddings, from the repository's models that have an `embedding` section in their config."""

import asyncio
import base64
from collections.abc import Sequence

from fastapi import Response
from pydantic_core import to_json

from phalanx.internal.tensors import Array
from phalanx_router.api.common.exchange import TensorExchange
from phalanx_router.api.common.http import Json
from phalanx_router.api.common.model_names import PLACEHOLDER_MODELS
from phalanx_router.api.openai.bodies import EmbeddingBody
from phalanx_router.errors import InvalidRequestError, UnavailableError
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.tensor_models.tensor_model import EMBED, TENSORS, TensorModel
from phalanx_router.text.embedding_inputs import Tokens


async def embed(exchange: TensorExchange) -> Response:
    body = await exchange.read(EmbeddingBody)
    model = _choose_model(exchange.registry, body.model)
    version = exchange.request.use(exchange.registry, model.name)
    exchange.request.name_operation("embeddings", version.name)
    if version.embedder is None:
        why = model.problem or f"{version.label} was loaded without `embedding` in its config"
        raise UnavailableError(f"{version.name} is not ready to embed: {why}")
    tokens, vectors = await version.embedder.embed(
        exchange.request.infer, version.max_batch_rows, body.inputs, body.dimensions
    )
    exchange.request.annotate(
        {
            "gen_ai.response.model": version.name,
            "gen_ai.embeddings.dimension.count": vectors.shape[1],
            "gen_ai.usage.input_tokens": sum(len(each.ids) for each in tokens),
        }
    )
    content = await asyncio.to_thread(_reply, version.name, tokens, vectors, body.encoding_format)
    return Response(content, media_type="application/json")


def _choose_model(registry: Registry, name: str) -> TensorModel:
    if name and (name not in PLACEHOLDER_MODELS or registry.has(TENSORS, name)):
        return registry.entry(EMBED, name)
    if len(names := [model.name for model in registry.entries(EMBED)]) > 1:
        raise InvalidRequestError("model", f"must say which embedding model is meant: {', '.join(names)}")
    return registry.entry(EMBED)


def _reply(model: str, tokens: Sequence[Tokens], vectors: Array, encoding: str) -> bytes:
    """An item at a time, since one call for millions of numbers would hold the GIL throughout."""
    items = []
    for index, (vector, each) in enumerate(zip(vectors, tokens, strict=True)):
        embedding = base64.b64encode(vector.astype("<f4")) if encoding == "base64" else vector.tolist()
        item: Json = {"object": "embedding", "index": index, "embedding": embedding}
        items.append(to_json(item | {"truncated": True} if each.is_truncated else item))
    count = sum(len(each.ids) for each in tokens)
    usage = to_json({"prompt_tokens": count, "total_tokens": count})
    return b'{"object":"list","model":%b,"usage":%b,"data":[%b]}' % (to_json(model), usage, b",".join(items))
