"""Embeddings, from the repository's models that have an `embedding` section in their config."""

import asyncio
import base64
from collections.abc import Sequence

from fastapi import Response
from pydantic_core import to_json

from phalanx.internal.tensors import Array
from phalanx_router.api.common.exchange import TensorExchange
from phalanx_router.api.common.http import Json
from phalanx_router.api.openai.bodies import EmbeddingBody
from phalanx_router.api.openai.submission import PLACEHOLDER_MODELS
from phalanx_router.errors import InvalidRequestError, UnavailableError, UnknownModelError
from phalanx_router.tensor_models.repository import Repository
from phalanx_router.text.embedding_inputs import Tokens


async def embed(exchange: TensorExchange) -> Response:
    body = await exchange.read(EmbeddingBody)
    repository = exchange.registry.tensors
    version = exchange.request.use(repository, _choose_model(repository, body.model))
    if version.embedder is None:
        why = repository.model(version.name).problem or f"{version.label} was loaded without `embedding` in its config"
        raise UnavailableError(f"{version.name} is not ready to embed: {why}")
    tokens, vectors = await version.embedder.embed(
        exchange.request.infer, version.max_batch_rows, body.inputs, body.dimensions
    )
    content = await asyncio.to_thread(_reply, version.name, tokens, vectors, body.encoding_format)
    return Response(content, media_type="application/json")


def _choose_model(repository: Repository, name: str) -> str:
    # Those that are loading or broken count too, or a caller would get vectors from another model meanwhile.
    names = [model.name for model in repository if any(each.config.embedding for each in model.versions)]
    if name in names:
        return name
    if name in repository:
        repository.find(name)  # says what is wrong with it, if anything is
    elif not name or name in PLACEHOLDER_MODELS:
        if len(names) > 1:
            raise InvalidRequestError("model", f"must say which embedding model is meant: {', '.join(names)}")
        if names:
            return names[0]
    served = ", ".join(names) or "none (they need --model-repository, and `embedding` in their config)"
    raise UnknownModelError(f"no such embedding model; this server has {served}")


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
