"""A conversation as every API hands it over, and the events of an answer, which every API only spells."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, get_args

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARACTERS = 256

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REASONING_EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)


@dataclass(frozen=True)
class FunctionTool:
    """What is None was not given, and is left out of the prompt."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool | None = None  # holds its arguments to the schema even when the model is free not to call


@dataclass(frozen=True)
class FunctionCall:
    id: str
    name: str
    arguments: str  # JSON text, unless the call was cut short or the model wrote it badly


@dataclass(frozen=True)
class ImagePart:
    source: bytes | str = field(repr=False)  # an image file, a data URL, or an http or https one
    max_side: int | None = None  # in pixels: a larger image is shrunk to that


@dataclass(frozen=True)
class ChatMessage:
    role: str  # "system", "developer", "user", "assistant", "tool", or another that the template knows
    content: str | Sequence[str | ImagePart] = ""  # a text, or its parts
    reasoning: str = ""
    tool_calls: Sequence[FunctionCall] = ()
    tool_call_id: str = ""  # of the call that a "tool" message answers
    name: str = ""

    @property
    def text(self) -> str:
        parts = [self.content] if isinstance(self.content, str) else self.content
        return "\n".join(part for part in parts if isinstance(part, str))

    @property
    def images(self) -> list[ImagePart]:
        return [] if isinstance(self.content, str) else [part for part in self.content if isinstance(part, ImagePart)]

    def with_images(self, change: Callable[[ImagePart], ImagePart | str]) -> "ChatMessage":
        """An image that becomes text is joined to its neighbours, with no line break."""
        if not self.images:
            return self
        parts: list[str | ImagePart] = []
        for is_text, run in groupby(self.content, lambda part: isinstance(part, str)):
            changed = [part if isinstance(part, str) else change(part) for part in run]
            parts += ["\n".join(map(str, changed))] if is_text else changed
        texts = [part for part in parts if isinstance(part, str)]
        return replace(self, content="".join(texts) if len(texts) == len(parts) else parts)


@dataclass(frozen=True)
class Chat:
    """An InvalidRequestError about a chat names one of these fields."""

    messages: Sequence[ChatMessage]
    tools: Sequence[FunctionTool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"  # "none" also leaves the tools out of the prompt
    # Only these may be called, though the prompt has all. To name one function is to require one call of it.
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None  # "none" switches thinking off, and any other on
    enable_thinking: bool | None = None  # the switch alone
    max_reasoning_tokens: int | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # goes before add_generation_prompt
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    def with_images(self, change: Callable[[ImagePart], ImagePart | str]) -> "Chat":
        return replace(self, messages=[message.with_images(change) for message in self.messages])


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """More of the arguments of the last call that started. No other kind of event comes between the two."""

    text: str


ChatEvent = TextDelta | ReasoningDelta | CallStart | ArgumentsDelta  # no text is empty
AnswerPart = TextDelta | ReasoningDelta | FunctionCall


def answer_parts(events: Iterable[ChatEvent]) -> list[AnswerPart]:
    """The events added up, in their order. A whole reply is made of these, so it cannot differ from a stream."""
    parts: list[AnswerPart] = []
    for _, run in groupby(events, type):
        first, *rest = run
        texts = [event.text for event in (first, *rest) if not isinstance(event, CallStart)]
        if isinstance(first, CallStart):
            parts += [FunctionCall(each.id, each.name, "") for each in (first, *rest) if isinstance(each, CallStart)]
        elif isinstance(first, ArgumentsDelta):
            call = parts.pop()
            assert isinstance(call, FunctionCall)
            parts.append(FunctionCall(call.id, call.name, "".join(texts)))
        else:
            parts.append(type(first)("".join(texts)))
    return parts


def answer_message(events: Iterable[ChatEvent]) -> ChatMessage:
    """The events added up, for an API whose reply has one place for each kind."""
    parts = answer_parts(events)
    return ChatMessage(
        "assistant",
        "".join(part.text for part in parts if isinstance(part, TextDelta)),
        "".join(part.text for part in parts if isinstance(part, ReasoningDelta)),
        [part for part in parts if isinstance(part, FunctionCall)],
    )
