"""Queueing an OpenAI body's request."""

from typing import Any, TypeVar

from phalanx_router.api.common.sampling_fields import submit_sampled
from phalanx_router.api.openai.bodies import SharedBody
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.request import GenerationRequest

_Body = TypeVar("_Body", bound=SharedBody)


async def submit(
    request: GenerationRequest, model: LanguageModel, body: SharedBody, names: dict[str, str], **fields: Any
) -> None:
    adapter = body.model if body.model in model.info.adapters else ""
    await submit_sampled(request, model, body, names, adapter=adapter, stream=body.stream, **fields)


def addressed(body: _Body, model: LanguageModel, adapter: str) -> _Body:
    """The route has chosen the model. The body's `model`, which is often an endpoint's name, can choose an adapter."""
    is_adapter = body.model in model.info.adapters
    return body.model_copy(update={"model": adapter or (body.model if is_adapter else model.info.model)})
