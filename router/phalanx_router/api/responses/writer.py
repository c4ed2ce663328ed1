"""Spells an answer's events as output items and stream events. A whole reply is the last event's response."""

import time
from collections.abc import Iterable

from phalanx_router.api.common.http import Json
from phalanx_router.api.responses.bodies import ResponseBody
from phalanx_router.api.responses.errors import error_object
from phalanx_router.api.responses.output_items import (
    CustomCallOutput,
    FunctionCallOutput,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from phalanx_router.api.responses.store import new_item_id, response_id_of
from phalanx_router.api.responses.tool_fields import HostedToolParam
from phalanx_router.api.responses.tools import Toolset
from phalanx_router.chat.types import CallStart, ChatEvent, ReasoningDelta, TextDelta
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Delta, FinishReason, Token
from phalanx_router.errors import OverloadedError, RequestError

_ECHOED = {
    "background",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "reasoning",
    "safety_identifier",
    "store",
    "top_logprobs",
    "truncation",
    "user",
}


class ResponseWriter:
    """Its methods add to the events that `take_events` hands over."""

    def __init__(self, request: GenerationRequest, body: ResponseBody, toolset: Toolset) -> None:
        self._request, self._toolset = request, toolset
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self.has_logprobs = "message.output_text.logprobs" in body.include
        self._head = _head(request, body)
        self._output: list[Json] = []
        self._open: OutputItem | None = None
        self._unscored: list[Token] = []  # the tokens since the last event
        self._events: list[Json] = []
        self._num_events = 0
        for kind in ("response.created", "response.in_progress"):
            self._emit(kind, response=self._response("in_progress"))

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def add(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if self.has_logprobs and delta.token and delta.token.id not in self._request.choices[0].valid.end_ids:
                self._unscored.append(delta.token)
            for event in delta.events:
                self._add_event(event)

    def finish(self) -> Json:
        """Returns the whole response."""
        reason = self._request.choices[0].finish_reason
        if reason is FinishReason.LENGTH:
            self._close_item("incomplete")
            response = self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            # Agents take a response with neither text nor a call for a turn that is still to be answered.
            if not self._output and isinstance(self._open, ReasoningOutput | None):
                self._open_item(MessageOutput())
            is_call = isinstance(self._open, FunctionCallOutput | CustomCallOutput)
            self._close_item("incomplete" if is_call and reason is not FinishReason.TOOL_CALLS else "completed")
            response = self._response("completed", completed_at=int(time.time()))
        self._emit(f"response.{response['status']}", response=response)
        return response

    def fail(self, error: RequestError) -> None:
        """The open item is not closed, or an agent would run half a call. OpenAI's SDK raises for `error.error`."""
        described = error_object(error)
        self._emit("error", **{key: described[key] for key in ("code", "message", "param")}, error=described)
        code = "rate_limit_exceeded" if isinstance(error, OverloadedError) else "server_error"
        self._emit("response.failed", response=self._response("failed", error={"code": code, "message": str(error)}))

    def _add_event(self, event: ChatEvent) -> None:
        tokens, self._unscored = self._unscored, []
        if isinstance(event, CallStart):
            tool = self._toolset.called(event.name)
            self._open_item((CustomCallOutput if tool.is_custom else FunctionCallOutput)(event.id, tool))
            return
        if isinstance(event, ReasoningDelta) and not isinstance(self._open, ReasoningOutput):
            self._open_item(ReasoningOutput(self._packs_reasoning))
        elif isinstance(event, TextDelta) and not isinstance(self._open, MessageOutput):
            self._open_item(MessageOutput())
            tokens = self._tokens_of_ending(tokens, event.text)
        assert self._open is not None
        logprobs = [self._logprob(token) for token in tokens] if isinstance(event, TextDelta) else []
        self._emit_of_item(self._open.push(event.text, logprobs))

    def _open_item(self, item: OutputItem) -> None:
        self._close_item("completed")
        item.id = new_item_id(item.id_prefix, self._request.id, str(len(self._output)))
        self._open = item
        self._emit("response.output_item.added", output_index=len(self._output), item=item.opened())
        self._emit_of_item(item.opening_events())

    def _close_item(self, status: str) -> None:
        if self._open is None:
            return
        self._emit_of_item(self._open.closing_events(is_whole=status == "completed"))
        item, self._open = self._open.closed(status), None
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit_of_item(self, events: Iterable[tuple[str, Json]]) -> None:
        assert self._open is not None
        for kind, fields in events:
            self._emit(f"response.{kind}", item_id=self._open.id, output_index=len(self._output), **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append({"type": kind, "sequence_number": self._num_events, **fields})
        self._num_events += 1

    def _response(self, status: str, **fields: object) -> Json:
        usage = None if status == "in_progress" else _usage(self._request)
        return {**self._head, "status": status, "output": list(self._output), "usage": usage, **fields}

    def _tokens_of_ending(self, tokens: list[Token], text: str) -> list[Token]:
        """Leaves out the markers that came before a message's first text."""
        start, missing = len(tokens), len(text.encode())
        while start and missing > 0:
            start -= 1
            missing -= len(self._request.model.tokenizer.token_bytes(tokens[start].id))
        return tokens[start:]

    def _logprob(self, token: Token) -> Json:
        return {**self._scored(token), "top_logprobs": [self._scored(other) for other in token.alternatives]}

    def _scored(self, token: Token) -> Json:
        raw = self._request.model.tokenizer.token_bytes(token.id)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": token.logprob, "bytes": list(raw)}


def _head(request: GenerationRequest, body: ResponseBody) -> Json:
    """What every state of the response has. Its tools are those that the model was given."""
    sampling = request.model.defaults.sampling(body.given_sampling_params(), body.temperature)
    tools = [tool for tool in body.tools if not isinstance(tool, HostedToolParam)]
    return {
        "id": response_id_of(request.id),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model_name,
        "completed_at": None,
        "error": None,
        "incomplete_details": None,
        **body.model_dump(include=_ECHOED),
        **body.model_dump(mode="json", include={"text", "tool_choice"}, by_alias=True, exclude_none=True),
        "tools": [tool.model_dump(mode="json", exclude_none=True) for tool in tools],  # which writes 1e999 as null
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "service_tier": "default",
    }


def _usage(request: GenerationRequest) -> Json:
    usage = request.usage
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_input_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
