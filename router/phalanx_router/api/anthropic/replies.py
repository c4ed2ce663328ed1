"""Spells an answer's events as a message of the Messages API, whole or as a stream."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress

import pydantic_core

from phalanx_router.api.anthropic.bodies import MessagesBody
from phalanx_router.api.anthropic.signatures import signature
from phalanx_router.api.common.exchange import Exchange
from phalanx_router.api.common.http import Json, event
from phalanx_router.chat.types import (
    AnswerPart,
    ArgumentsDelta,
    CallStart,
    ChatEvent,
    FunctionCall,
    ReasoningDelta,
    TextDelta,
    answer_parts,
)
from phalanx_router.engine.request import KEEP_ALIVE_SECONDS, GenerationRequest
from phalanx_router.engine.types import FinishReason

_STOP_REASONS = {
    FinishReason.LENGTH: "max_tokens",
    FinishReason.EOS_TOKEN: "end_turn",
    FinishReason.STOP_SEQUENCE: "stop_sequence",
    FinishReason.TOOL_CALLS: "tool_use",
}


def whole_message(request: GenerationRequest, body: MessagesBody) -> Json:
    [choice] = request.choices
    parts = answer_parts(choice.events)
    was_cut = choice.finish_reason in (FinishReason.LENGTH, FinishReason.STOP_SEQUENCE)
    content = [_block(part, _shows_thinking(body), was_cut and part is parts[-1]) for part in parts]
    return _opening(request) | {"content": content, **_stop(request, body)}


async def stream_message(exchange: Exchange, body: MessagesBody) -> None:
    request, blocks = exchange.request, _BlockStream(_shows_thinking(body))
    written_at: float | None = None

    async def write(events: list[Json]) -> None:
        nonlocal written_at
        if written_at is None:  # not sooner, since the count of cached tokens is known once the request is running
            opening = _opening(request)
            opening["usage"] |= {"output_tokens": 0, "output_tokens_details": None}
            events = [{"type": "message_start", "message": opening}, *events]
        written_at = time.monotonic()
        await exchange.write(event(each, each["type"]) for each in events)

    async for deltas in request.stream(lambda: write([{"type": "ping"}])):
        events = [each for delta in deltas for chat_event in delta.events for each in blocks.push(chat_event)]
        if events or written_at is None:
            await write(events)
        elif time.monotonic() - written_at > KEEP_ALIVE_SECONDS:  # tokens come, but none of them is shown
            await write([{"type": "ping"}])
    ending = {"type": "message_delta", "delta": _stop(request, body), "usage": _usage(request)}
    await write([*blocks.close(), ending, {"type": "message_stop"}])


class _BlockStream:
    """Starts a content block whenever the kind of event changes."""

    def __init__(self, shows_thinking: bool) -> None:
        self._shows_thinking = shows_thinking
        self._index = -1
        self._open_kind: type[ChatEvent] | None = None
        self._hidden: list[str] = []

    def push(self, given: ChatEvent) -> Iterator[Json]:
        if isinstance(given, CallStart):
            yield from self._start(CallStart, {"type": "tool_use", "id": given.id, "name": given.name, "input": {}})
        elif isinstance(given, ArgumentsDelta):
            yield self._delta("input_json_delta", partial_json=given.text)
        elif isinstance(given, TextDelta):
            if self._open_kind is not TextDelta:
                yield from self._start(TextDelta, {"type": "text", "text": ""})
            yield self._delta("text_delta", text=given.text)
        else:
            if self._open_kind is not ReasoningDelta:
                yield from self._start(ReasoningDelta, {"type": "thinking", "thinking": "", "signature": ""})
            if self._shows_thinking:
                yield self._delta("thinking_delta", thinking=given.text)
            else:
                self._hidden.append(given.text)

    def close(self) -> Iterator[Json]:
        if self._open_kind is ReasoningDelta:
            yield self._delta("signature_delta", signature=signature("".join(self._hidden)))
            self._hidden.clear()
        if self._open_kind is not None:
            yield {"type": "content_block_stop", "index": self._index}

    def _start(self, kind: type[ChatEvent], block: Json) -> Iterator[Json]:
        yield from self.close()
        self._index, self._open_kind = self._index + 1, kind
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}


def _shows_thinking(body: MessagesBody) -> bool:
    return body.thinking is None or body.thinking.display == "summarized"


def _block(part: AnswerPart, shows_thinking: bool, was_cut: bool) -> Json:
    if isinstance(part, FunctionCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": _input(part.arguments, was_cut)}
    if isinstance(part, TextDelta):
        return {"type": "text", "text": part.text}
    shown, hidden = (part.text, "") if shows_thinking else ("", part.text)
    return {"type": "thinking", "thinking": shown, "signature": signature(hidden)}


def _input(arguments: str, was_cut: bool) -> Json:
    """It has to be an object. A call that was cut short has its finished values, as in the SDK's sum of a stream."""
    with suppress(ValueError):
        if isinstance(value := pydantic_core.from_json(arguments or "{}", allow_partial=was_cut), dict):
            json.dumps(value, allow_nan=False)  # 1e999 is read as infinity, which JSON cannot hold
            return value
    return {"INVALID_JSON": arguments}  # the tool refuses this, and the model then sees what it wrote


def _opening(request: GenerationRequest) -> Json:
    return {
        "id": request.reply_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": request.model_name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(request),
    }


def _stop(request: GenerationRequest, body: MessagesBody) -> Json:
    [choice] = request.choices
    assert choice.finish_reason is not None
    limit = min(body.max_tokens, request.model.defaults.new_tokens_limit or body.max_tokens)
    is_context_full = choice.finish_reason is FinishReason.LENGTH and choice.num_output_tokens < limit
    reason = "model_context_window_exceeded" if is_context_full else _STOP_REASONS[choice.finish_reason]
    return {"stop_reason": reason, "stop_sequence": choice.matched_stop if reason == "stop_sequence" else None}


def _usage(request: GenerationRequest) -> Json:
    """The three counts of the input add up to its length."""
    usage = request.usage
    return {
        "input_tokens": usage.input_tokens - usage.cached_input_tokens,
        "cache_read_input_tokens": usage.cached_input_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
