"""JetStream's Decode, which its gRPC and HTTP APIs both carry."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from phalanx.internal import jetstream_pb2 as pb
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Delta, FinishReason, GenerationInput, Prompt
from phalanx_router.errors import InvalidRequestError

_FIELD_NAMES = {
    "text": "text_content",
    "token_ids": "token_content",
    "max_new_tokens": "max_tokens",
    "n": "num_samples",
    "adapter": "lora_adapter_id",
}


async def submit(request: GenerationRequest, model: LanguageModel, message: pb.DecodeRequest) -> None:
    if message.session_cache:
        raise InvalidRequestError("session_cache", "is not supported; send the whole prompt, whose start is cached")
    if message.max_tokens < 1:
        raise InvalidRequestError("max_tokens", f"must be at least 1, not {message.max_tokens}")
    translated = GenerationInput(
        prompts=[_prompt(message, model)],
        # A request has no settings for sampling, and several greedy samples would all be the same.
        sampling=model.defaults.sampling({}, temperature=1.0 if message.num_samples > 1 else 0.0),
        adapter=message.lora_adapter_id,
        max_new_tokens=message.max_tokens,
        n=message.num_samples or 1,
        priority=message.priority,
        stream=True,
    )
    try:
        await request.submit(model, translated)
    except InvalidRequestError as error:
        raise error.spelled(_FIELD_NAMES) from None


def _prompt(message: pb.DecodeRequest, model: LanguageModel) -> Prompt:
    if message.HasField("text_content"):
        return message.text_content.text
    if not message.HasField("token_content"):
        raise InvalidRequestError("text_content", "or `token_content` must be set")
    ids = message.token_content.token_ids[: model.info.max_input_tokens + 1]  # enough to be refused
    return ids if message.has_bos or not ids else model.tokenizer.with_start_token(ids)


async def stream(
    request: GenerationRequest, message: pb.DecodeRequest, send: Callable[[pb.DecodeResponse], Awaitable[None]]
) -> None:
    """Clients count on a message having every sample, in order, with at most one token each."""
    with_text, has_begun = message.HasField("text_content"), False
    unsent: list[deque[Delta]] = [deque() for _ in request.choices]
    nothing = _response([None] * len(unsent), with_text)

    async def keep_alive() -> None:
        if has_begun:  # JetStream's benchmark takes the first message for the first token
            await send(nothing)

    async for deltas in request.stream(keep_alive):
        has_begun = True
        for delta in deltas:
            unsent[delta.choice].append(delta)
        while any(unsent):
            await send(_response((each.popleft() if each else None for each in unsent), with_text))
        # JetStream notices the limit one step late, and that step has an empty message.
        if request.is_drained and any(choice.finish_reason is FinishReason.LENGTH for choice in request.choices):
            await send(nothing)


def _response(deltas: Iterable[Delta | None], with_text: bool) -> pb.DecodeResponse:
    response = pb.DecodeResponse()
    for delta in deltas:
        sample = response.stream_content.samples.add()
        if delta is not None and delta.token is not None:
            sample.token_ids.append(delta.token.id)
            sample.text = delta.text if with_text else ""
    return response
