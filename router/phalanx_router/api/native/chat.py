"""Translates the gRPC API's chats, and spells the events of their answers."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal, cast

import pydantic_core
from google.protobuf.message import Message

from phalanx.v1 import generation_pb2 as pb
from phalanx_router.api.common.http import Json, check_json_size
from phalanx_router.chat.types import (
    MAX_MESSAGES,
    MAX_TOOLS,
    REASONING_EFFORTS,
    CallStart,
    Chat,
    ChatEvent,
    ChatMessage,
    FunctionCall,
    FunctionTool,
    ImagePart,
    ReasoningDelta,
    ReasoningEffort,
    TextDelta,
    answer_message,
)
from phalanx_router.errors import InvalidRequestError

MAX_CALLS_AND_PARTS = 1 << 17  # each is two bytes on the wire, and an object here
_TOOL_CHOICES: dict[int, Literal["auto", "none", "required"]] = {
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}


def translate_chat(chat: pb.Chat) -> Chat:
    # One too many is enough to be refused, without copying millions.
    messages, tools = chat.messages[: MAX_MESSAGES + 1], chat.tools[: MAX_TOOLS + 1]
    if sum(len(each.tool_calls) + len(each.content_parts) + len(each.parts) for each in messages) > MAX_CALLS_AND_PARTS:
        raise InvalidRequestError("messages", f"have more than {MAX_CALLS_AND_PARTS} tool calls and content parts")
    arguments = (call.arguments for message in messages for call in message.tool_calls)
    json_texts = chain([chat.template_arguments], (tool.parameters for tool in tools), arguments)
    check_json_size("chat", "".join(json_texts).encode())
    if chat.tool_choice not in _TOOL_CHOICES:
        raise InvalidRequestError("tool_choice", f"has the unknown value {chat.tool_choice}")
    if chat.reasoning_effort not in ("", *REASONING_EFFORTS):
        raise InvalidRequestError("reasoning_effort", f"must be one of {', '.join(REASONING_EFFORTS)}")
    if len(chat.allowed_tools.names) > MAX_TOOLS:
        raise InvalidRequestError("allowed_tools", f"has more than {MAX_TOOLS} names")
    return Chat(
        [_message(index, message) for index, message in enumerate(messages)],
        [_tool(index, tool) for index, tool in enumerate(tools)],
        tool_choice=_TOOL_CHOICES[chat.tool_choice],
        allowed_tools=list(chat.allowed_tools.names) if chat.HasField("allowed_tools") else None,
        parallel_tool_calls=if_set(chat, "parallel_tool_calls", True),
        reasoning_effort=cast(ReasoningEffort, chat.reasoning_effort) or None,
        enable_thinking=if_set(chat, "enable_thinking"),
        max_reasoning_tokens=if_set(chat, "max_reasoning_tokens"),
        add_generation_prompt=if_set(chat, "add_generation_prompt", True),
        continue_final_message=chat.continue_final_message,
        template_arguments=_json_object("template_arguments", chat.template_arguments) or {},
    )


def if_set(message: Message, field: str, default: Any = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default


def _message(index: int, message: pb.ChatMessage) -> ChatMessage:
    if message.content and message.content_parts:
        raise InvalidRequestError(f"messages.{index}", "has both `content` and `content_parts`")
    if message.parts and (message.content or message.content_parts):
        raise InvalidRequestError(f"messages.{index}", "has `parts` beside `content` or `content_parts`")
    parts = [_part(f"messages.{index}.parts.{place}", part) for place, part in enumerate(message.parts)]
    return ChatMessage(
        message.role,
        parts or list(message.content_parts) or message.content,
        message.reasoning,
        [FunctionCall(call.id, call.name, call.arguments) for call in message.tool_calls],
        message.tool_call_id,
        message.name,
    )


def _part(field: str, part: pb.ContentPart) -> str | ImagePart:
    if part.HasField("text"):
        return part.text
    if (source := part.image.WhichOneof("source")) is None:
        raise InvalidRequestError(field, "needs `text`, or an `image` with `data` or a `url`")
    return ImagePart(getattr(part.image, source), part.image.max_side or None)


def _tool(index: int, tool: pb.Tool) -> FunctionTool:
    parameters = _json_object(f"tools.{index}.parameters", tool.parameters)
    return FunctionTool(tool.name, if_set(tool, "description"), parameters, if_set(tool, "strict"))


def _json_object(field: str, text: str) -> Json | None:
    if not text:
        return None
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(field, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(field, "must be a JSON object")
    return value


def spell_event(event: ChatEvent) -> pb.ChatEvent:
    if isinstance(event, TextDelta):
        return pb.ChatEvent(text=event.text)
    if isinstance(event, ReasoningDelta):
        return pb.ChatEvent(reasoning=event.text)
    if isinstance(event, CallStart):
        return pb.ChatEvent(tool_call=pb.ToolCall(id=event.id, name=event.name))
    return pb.ChatEvent(arguments=event.text)


def spell_answer(events: Iterable[ChatEvent]) -> pb.ChatMessage:
    answer = answer_message(events)
    calls = [pb.ToolCall(id=call.id, name=call.name, arguments=call.arguments) for call in answer.tool_calls]
    return pb.ChatMessage(role=answer.role, content=answer.text, reasoning=answer.reasoning, tool_calls=calls)
