"""The OpenAI-compatible API: completions, chat completions, embeddings and models."""

from phalanx_router.api.common.openai_errors import ERRORS
from phalanx_router.api.common.protocol import ApiProtocol
from phalanx_router.api.openai import chat, completions, routes
from phalanx_router.api.openai.bodies import ChatBody, CompletionBody, EmbeddingBody

PROTOCOL = ApiProtocol(
    name="openai",
    router=routes.router,
    bodies=(CompletionBody, ChatBody, EmbeddingBody),
    errors=ERRORS,
    claimed_paths="(?s)/v1.*",
    body_handlers={"messages": chat.invoke, "prompt": completions.invoke},
)
