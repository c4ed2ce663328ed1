"""What completions and chat completions have in common, in requests and in replies."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from phalanx import __version__
from phalanx_router.api.common.http import Exchange, event
from phalanx_router.api.openai.bodies import ResponseFormat, SamplingFields, SharedBody
from phalanx_router.api.tgi.bodies import TgiGrammar
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import (
    ANY_OBJECT,
    Delta,
    FinishReason,
    GenerationInput,
    Grammar,
    JsonSchema,
    OneOf,
    Regex,
)
from phalanx_router.errors import InvalidRequestError
from phalanx_router.lifecycle.registry import Registry

Json = dict[str, Any]

FINISH_REASONS = {
    None: None,
    FinishReason.LENGTH: "length",
    FinishReason.EOS_TOKEN: "stop",
    FinishReason.STOP_SEQUENCE: "stop",
}

# What TGI's manual and the Hugging Face client put in `model`, which TGI never looked at.
PLACEHOLDER_MODELS = ("tgi", "dummy", "-")
_SAMPLING_FIELDS = {"temperature", "top_k", "top_p", "min_p", "typical_p", "logit_bias"}
_SAMPLING_FIELDS |= {"repetition_penalty", "frequency_penalty", "presence_penalty"}


def find_model(registry: Registry, name: str) -> LanguageModel:
    """An adapter's name finds the model that it adapts."""
    return registry.find_with_adapter("" if name in PLACEHOLDER_MODELS else name)[0]


async def submit(
    request: GenerationRequest, model: LanguageModel, body: SharedBody, names: dict[str, str], **fields: Any
) -> None:
    adapter = body.model if body.model in model.info.adapters else ""
    await submit_sampled(request, model, body, names, adapter=adapter, stream=body.stream, **fields)


async def submit_sampled(
    request: GenerationRequest, model: LanguageModel, body: SamplingFields, names: dict[str, str], **fields: Any
) -> None:
    """Queue the request that `body` and `fields` make. `names` says what the caller calls those fields."""
    grammars = _grammars(body)
    if forced := fields.pop("grammar", None):
        grammars["tools"] = forced
    if len(grammars) > 1:
        first, second, *_ = grammars
        raise InvalidRequestError(first, f"cannot be combined with `{second}`, which also constrains the answer")
    # OpenAI's seeds are signed.
    seed = body.seed + 2**64 if body.seed is not None and -(2**63) <= body.seed < 0 else body.seed
    given = body.model_dump(include=_SAMPLING_FIELDS, exclude_unset=True)
    if body.top_k == -1:
        given["top_k"] = 0
    translated = GenerationInput(
        prompts=(),
        sampling=model.defaults.sampling(given | {"seed": seed}, temperature=body.temperature),
        stop=body.stop_strings,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        n=body.n,
        grammar=next(iter(grammars.values()), None),
        priority=body.priority,
    )
    try:
        await request.submit(model, replace(translated, **fields))
    except InvalidRequestError as error:
        raise error.spelled({"grammar": next(iter(grammars), ""), **names}) from None


def _grammars(body: SamplingFields) -> dict[str, Grammar]:
    """By the field that asks for each."""
    outputs = body.structured_outputs
    ways: list[tuple[str, Any, Callable[[Any], Grammar | None]]] = [
        ("response_format", body.response_format, _format_grammar),
        ("structured_outputs.json", outputs.json_, JsonSchema),
        ("structured_outputs.json_object", outputs.json_object, lambda _: ANY_OBJECT),
        ("structured_outputs.regex", outputs.regex, Regex),
        ("structured_outputs.choice", outputs.choice, OneOf),
        ("guided_json", body.guided_json, JsonSchema),
        ("guided_regex", body.guided_regex, Regex),
        ("guided_choice", body.guided_choice, OneOf),
    ]
    return {name: grammar for name, value, make in ways if value is not None and (grammar := make(value))}


def _format_grammar(given: ResponseFormat) -> Grammar | None:
    if given.type == "json_schema" and given.json_schema is not None and given.value is None:
        return JsonSchema(given.json_schema.schema_)
    if given.type != "text" and given.json_schema is None and given.value is not None:
        return TgiGrammar(type=given.type, value=given.value).translated()
    if given.type in ("text", "json_object") and given.json_schema is None and given.value is None:
        return ANY_OBJECT if given.type == "json_object" else None
    raise InvalidRequestError("response_format", f"has the wrong fields for the type {given.type}")


def envelope(request: GenerationRequest, id_prefix: str, kind: str) -> Json:
    info = request.model.info
    return {
        "id": f"{id_prefix}-{request.id}",
        "object": kind,
        "created": int(time.time()),
        "model": request.model_name,
        # What a seed's answer depends on, besides the request.
        "system_fingerprint": f"phalanx-{__version__}-{info.num_shards}x{info.device}-{info.kernels}-"
        f"{info.dtype}-{info.compute_dtype}-{info.kv_cache_dtype}",
    }


def usage(request: GenerationRequest, output_tokens: int | None = None) -> Json:
    counts = request.usage
    completion = counts.output_tokens if output_tokens is None else output_tokens
    return {
        "prompt_tokens": counts.input_tokens,
        "completion_tokens": completion,
        "total_tokens": counts.input_tokens + completion,
        "prompt_tokens_details": {"cached_tokens": counts.cached_input_tokens},
    }


async def stream(
    exchange: Exchange, body: SharedBody, head: Json, choices_of: Callable[[Delta], Iterable[Json]]
) -> None:
    """Send a chunk for each of the choices that a delta turns into."""
    request, options, sent_tokens = exchange.request, body.stream_options, 0
    await exchange.start_stream()
    async for deltas in request.stream(exchange.keep_alive):
        events = []
        for delta in deltas:
            sent_tokens += delta.token is not None
            tail = {"usage": usage(request, sent_tokens)} if options.continuous_usage_stats else {}
            events += [event({**head, "choices": [choice], **tail}) for choice in choices_of(delta)]
        await exchange.write(events)
    closing = [event({**head, "choices": [], "usage": usage(request)})] if options.include_usage else []
    await exchange.write([*closing, b"data: [DONE]\n\n"])


def token_label(raw: bytes) -> str:
    """OpenAI's way to keep apart the tokens that are only part of a character."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
