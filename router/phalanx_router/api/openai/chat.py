"""OpenAI's Chat Completions, with tool calls and reasoning."""

import asyncio
import secrets
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pydantic_core
from fastapi import Response

from phalanx_router.api.common.exchange import Exchange
from phalanx_router.api.common.http import Json, json_response
from phalanx_router.api.common.model_names import find_model
from phalanx_router.api.common.sampling_fields import FINISH_REASONS
from phalanx_router.api.openai import replies, submission
from phalanx_router.api.openai.bodies import ChatBody, Message, NamedToolChoice, ToolCall
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Chat, Delta, FinishReason, FunctionCalls, Token
from phalanx_router.errors import InvalidRequestError
from phalanx_router.text import reasoning, tool_calls
from phalanx_router.text.reasoning import ReasoningSplitter
from phalanx_router.text.tool_calls import CallPiece, ForcedCallParser, FreeCallParser

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}


async def complete(exchange: Exchange) -> Response | None:
    return await _answer(exchange, await exchange.read(ChatBody))


async def invoke(exchange: Exchange, model: LanguageModel, adapter: str) -> Response | None:
    return await _answer(exchange, submission.addressed(await exchange.read(ChatBody), model, adapter))


async def _answer(exchange: Exchange, body: ChatBody) -> Response | None:
    request, model = exchange.request, find_model(exchange.registry, body.model)[0]
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs", "needs `logprobs` to be true")
    tools, forced = [] if body.tool_choice == "none" else body.tools, _forced_calls(body)
    thinks = model.tokenizer.template is not None and model.tokenizer.template.uses_think_tags
    limit_name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    chat = Chat(
        [_message(message) for message in body.messages],
        [{"type": "function", "function": tool.function.model_dump(exclude_unset=True)} for tool in tools],
        body.chat_template_kwargs,
    )
    await submission.submit(
        request,
        model,
        body,
        {"max_new_tokens": limit_name, "template_arguments": "chat_template_kwargs"},
        prompts=[chat],
        max_new_tokens=getattr(body, limit_name),
        top_logprobs=body.top_logprobs,
        grammar=forced,
        shown_special_tokens=[*(tool_calls.MARKERS if tools else ()), *(reasoning.MARKERS if thinks else ())],
    )

    writers = []
    for choice in request.choices:
        is_free = not choice.valid.sampling.grammar
        splitter = (
            ReasoningSplitter(model.tokenizer.decode(choice.valid.prompt_ids[-8:])) if thinks and is_free else None
        )
        free_parser = FreeCallParser({tool.function.name for tool in tools}, body.parallel_tool_calls)
        parser = ForcedCallParser() if forced else free_parser if tools and is_free else None
        writers.append(_Writer(request, choice, body.logprobs, splitter, parser))
    if body.stream:
        head = replies.envelope(request, "chatcmpl", "chat.completion.chunk")
        openings = iter([_opening(choice) for choice in request.choices])  # used up by the first delta
        await replies.stream(exchange, body, head, lambda delta: chain(openings, writers[delta.choice].chunks(delta)))
        return None
    await request.finish()
    choices = await asyncio.to_thread(list, (writer.whole() for writer in writers))
    head = replies.envelope(request, "chatcmpl", "chat.completion")
    return json_response({**head, "choices": choices, "usage": replies.usage(request)})


def _forced_calls(body: ChatBody) -> FunctionCalls | None:
    schemas = {tool.function.name: _arguments_schema(tool.function.parameters) for tool in body.tools}
    if len(schemas) < len(body.tools):
        raise InvalidRequestError("tools", "has two functions with one name")
    if isinstance(body.tool_choice, NamedToolChoice):
        if (name := body.tool_choice.function.name) not in schemas:
            raise InvalidRequestError("tool_choice", "names a function that is not in `tools`")
        return FunctionCalls({name: schemas[name]}, several=False)
    if body.tool_choice != "required":
        return None
    if not schemas:
        raise InvalidRequestError("tool_choice", "is required, but there are no `tools`")
    return FunctionCalls(schemas, body.parallel_tool_calls)


def _arguments_schema(parameters: Json) -> Json:
    """A plain list of parameters is taken to be complete, or a model would add some that the function lacks."""
    named, required = parameters.get("properties") if parameters else {}, parameters.get("required", [])
    is_complete = (
        parameters.keys() <= _PLAIN_KEYWORDS
        and isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
    )
    return {**parameters, "type": "object", **({"additionalProperties": False} if is_complete else {})}


def _message(message: Message) -> Json:
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError("messages", f"has a {message.role} message with no content")
    content = message.content or ""
    translated = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        **message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True),
    }
    if message.tool_calls:
        translated["tool_calls"] = [_earlier_call(call) for call in message.tool_calls]
    return translated


def _earlier_call(call: ToolCall) -> Json:
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):  # templates expect an object; a call that was cut short stays as it was
        with suppress(ValueError):
            arguments = pydantic_core.from_json(arguments or "{}")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _opening(choice: Choice) -> Json:
    """The OpenAI SDK expects choices to open in order, and counts the logprobs of an opening chunk twice."""
    delta = {"role": "assistant", "content": ""}
    return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}


def _new_call_id() -> str:
    """Mistral's templates insist on nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class _Writer:
    """Turns one choice's deltas into chunks. A whole message is those chunks added up, so the two cannot differ."""

    def __init__(
        self,
        request: GenerationRequest,
        choice: Choice,
        with_logprobs: bool,
        splitter: ReasoningSplitter | None,
        parser: ForcedCallParser | FreeCallParser | None,
    ) -> None:
        self._tokenizer, self._choice, self._with_logprobs = request.model.tokenizer, choice, with_logprobs
        self._splitter, self._parser = splitter, parser
        self._num_calls = 0

    def chunks(self, delta: Delta) -> Iterator[Json]:
        is_last = delta.finish_reason is not None
        thought, content = self._splitter.push(delta.text, is_last) if self._splitter else ("", delta.text)
        content, calls = self._parser.push(content, is_last) if self._parser else (content, [])
        change: Json = {"content": content} if content else {}
        if thought:
            change["reasoning_content"] = thought
        if calls:
            change["tool_calls"] = self._call_deltas(calls)
        reason = FINISH_REASONS[delta.finish_reason]
        if self._num_calls and delta.finish_reason is FinishReason.EOS_TOKEN:
            reason = "tool_calls"
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        if change or logprobs or is_last:
            yield {"index": self._choice.index, "delta": change, "logprobs": logprobs, "finish_reason": reason}

    def whole(self) -> Json:
        chunks = [chunk for delta in self._choice.deltas for chunk in self.chunks(delta)]
        content, thought = (
            "".join(c["delta"].get(key, "") for c in chunks) for key in ("content", "reasoning_content")
        )
        calls: dict[int, Json] = {}
        for piece in (piece for chunk in chunks for piece in chunk["delta"].get("tool_calls", ())):
            if (known := calls.setdefault(piece.pop("index"), piece)) is not piece:
                known["function"]["arguments"] += piece["function"]["arguments"]
        message: Json = {"role": "assistant", "content": content if content or not calls else None}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = list(calls.values())
        entries = [entry for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]]
        return {
            "index": self._choice.index,
            "message": message,
            "logprobs": {"content": entries} if self._with_logprobs else None,
            "finish_reason": chunks[-1]["finish_reason"],
        }

    def _call_deltas(self, pieces: Sequence[CallPiece]) -> list[Json]:
        """The id and name are sent once, since clients join every string that comes twice."""
        deltas: list[Json] = []
        for name, arguments in pieces:
            if name is None:
                deltas.append({"index": self._num_calls - 1, "function": {"arguments": arguments}})
            else:
                function = {"name": name, "arguments": arguments}
                deltas.append(
                    {"index": self._num_calls, "id": _new_call_id(), "type": "function", "function": function}
                )
                self._num_calls += 1
        return deltas

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.token is None or delta.finish_reason is FinishReason.EOS_TOKEN:
            return None
        top = [self._entry(other) for other in delta.token.alternatives]
        return {"content": [{**self._entry(delta.token), "top_logprobs": top}]}

    def _entry(self, token: Token) -> Json:
        raw = self._tokenizer.token_bytes(token.id)
        return {"token": replies.token_label(raw), "logprob": token.logprob, "bytes": list(raw)}
