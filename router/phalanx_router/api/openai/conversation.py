"""The fields of OpenAI's chat bodies that decide the prompt, and the `Chat` that they make."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from phalanx_router.api.common.fields import FAIL_FAST, Fields, check_count, hint, lists_in
from phalanx_router.api.common.http import Json
from phalanx_router.api.common.image_fields import ONLY_TEXT_AND_IMAGES, ImageDetail, image_part
from phalanx_router.chat.types import (
    MAX_MESSAGES,
    MAX_TOOL_NAME_CHARACTERS,
    MAX_TOOLS,
    Chat,
    ChatMessage,
    FunctionCall,
    FunctionTool,
    ImagePart,
    ReasoningEffort,
)
from phalanx_router.errors import InvalidRequestError

FIELD_NAMES = {
    "allowed_tools": "tool_choice",
    "template_arguments": "chat_template_kwargs",
    "max_reasoning_tokens": "thinking_token_budget",
}
_LISTS_OF_A_MESSAGE = ("content", "tool_calls", "thinking_blocks", "reasoning_details")
_OTHER_MEDIA = ("input_audio", "audio_url", "video_url", "file", "document_url")


class Function(Fields):
    name: str = Field(min_length=1, max_length=MAX_TOOL_NAME_CHARACTERS)
    description: str = ""
    parameters: Json = Field(default={})
    strict: bool = False
    cache_control: Json | None = hint()

    def translated(self) -> FunctionTool:
        return FunctionTool(**{name: getattr(self, name) for name in self.model_fields_set - {"cache_control"}})


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Json | None = hint()


Tools = Annotated[list[Tool], FAIL_FAST, Field(max_length=MAX_TOOLS)]


class FunctionName(Fields):
    name: str


class NamedToolChoice(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Fields):
    mode: Literal["auto", "required"]
    tools: Tools = Field(description="Only their names are read.")


class SubsetToolChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


# Clients send back the messages that they got, with whatever their library has added to them.
class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction

    def translated(self) -> FunctionCall:
        given = self.function.arguments
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return FunctionCall(self.id or "", self.function.name, text)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL, or an http or https one on a host in --allowed-image-hosts.")
    detail: ImageDetail | None = Field(default=None, description="`low` shrinks the image; the others leave it.")

    @model_validator(mode="before")
    @classmethod
    def _take_a_bare_url(cls, given: Any) -> Any:
        """As Mistral does."""
        return {"url": given} if isinstance(given, str) else given


class MessagePart(BaseModel):
    """What it holds is under the key that its type names, or for words under `text`. Redacted thinking has none."""

    type: Literal["text", "image_url", "refusal", "thinking", "reasoning", "redacted_thinking"]
    text: str | None = None
    image_url: ImageUrl | None = None
    refusal: str | None = None
    thinking: str | Annotated[list[TextPart], FAIL_FAST] | None = None  # Mistral's has parts of its own
    reasoning: str | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _is_no_other_medium(cls, given: Any) -> Any:
        if given in _OTHER_MEDIA:
            raise ValueError(ONLY_TEXT_AND_IMAGES)
        return given

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        has_words = self.text is not None and self.type != "image_url"
        if self.type != "redacted_thinking" and not has_words and getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs `{self.type}`")
        return self

    @property
    def is_reasoning(self) -> bool:
        return self.type not in ("text", "image_url", "refusal")

    def translated(self) -> str | ImagePart:
        image = self.image_url
        return image_part(image.url, image.detail) if image and self.type == "image_url" else self.words

    @property
    def words(self) -> str:
        given = getattr(self, self.type, None) or self.text or ""
        return given if isinstance(given, str) else "".join(part.text for part in given)


class ReasoningDetail(BaseModel):
    """OpenRouter's. One that is encrypted has neither field."""

    text: str | None = None
    summary: str | None = None


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[MessagePart], FAIL_FAST] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    thinking_blocks: Annotated[list[MessagePart], FAIL_FAST] | None = None
    reasoning_details: Annotated[list[ReasoningDetail], FAIL_FAST] | None = None
    prefix: bool | None = Field(default=None, description="Mistral's and DeepSeek's `continue_final_message`.")
    partial: bool | None = Field(default=None, description="Kimi's and Qwen's name for `prefix`.")
    # Named so that they are refused. As unknown keys they would be left out of the prompt without a word.
    function_call: None = None
    audio: None = None

    def translated(self) -> ChatMessage:
        reasoning = next(filter(None, self._copies_of_reasoning()), "")
        if self.role != "assistant" and self.content is None:
            raise InvalidRequestError("messages", f"has a {self.role} message with no content")
        if self.role != "assistant" and (reasoning or self.tool_calls):
            raise InvalidRequestError("messages", f"has a {self.role} message with reasoning or tool calls")
        content = self.content or self.refusal or ""
        return ChatMessage(
            self.role,
            content if isinstance(content, str) else [part.translated() for part in content if not part.is_reasoning],
            reasoning,
            [call.translated() for call in self.tool_calls or ()],
            self.tool_call_id or "",
            self.name or "",
        )

    def _copies_of_reasoning(self) -> Iterator[str | None]:
        """Clients send one reasoning under several names at once, so only the first counts."""
        yield from (self.reasoning_content, self.reasoning, self.thinking)
        for parts in (self.content, self.thinking_blocks):
            if isinstance(parts, list):
                yield "\n".join(filter(None, (part.words for part in parts if part.is_reasoning)))
        # These may be a stream's pieces, as they came.
        yield "".join(detail.text or "" for detail in self.reasoning_details or ())
        yield "".join(detail.summary or "" for detail in self.reasoning_details or ())


class ConversationFields(Fields):
    messages: Annotated[list[Message], FAIL_FAST] = Field(
        max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hello!"}]]
    )
    tools: Tools = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | SubsetToolChoice = "auto"
    tool_prompt: str = Field(default="", description="TGI's: added to the last message if there are tools to call.")
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int = Field(default=-1, ge=-1, description="The most tokens of reasoning; -1 is no limit.")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @field_validator("messages", mode="before")
    @classmethod
    def _count_parts_and_calls(cls, given: Any) -> Any:
        if isinstance(given, list):
            count = 0
            for items in lists_in(given[:MAX_MESSAGES], *_LISTS_OF_A_MESSAGE):
                count += len(items) + sum(map(len, lists_in(items[:MAX_MESSAGES], "thinking")))
                check_count(count, MAX_MESSAGES, "content parts and tool calls")
        return given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _take_a_bare_name(cls, given: Any) -> Any:
        """As in TGI."""
        is_name = isinstance(given, str) and given not in ("auto", "none", "required")
        return {"function": {"name": given}} if is_name else given

    def chat(self) -> Chat:
        asks_for_a_new_turn = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        is_continued = self.continue_final_message or any(last.prefix or last.partial for last in self.messages[-1:])
        if is_continued and asks_for_a_new_turn:
            raise InvalidRequestError("continue_final_message", "cannot be true if `add_generation_prompt` is")
        return Chat(
            self._translated_messages(),
            [tool.function.translated() for tool in self.tools],
            **self._choice_of_tools(),
            reasoning_effort=self.reasoning_effort,
            max_reasoning_tokens=None if self.thinking_token_budget == -1 else self.thinking_token_budget,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=is_continued,
            template_arguments=self.chat_template_kwargs,
        )

    def _translated_messages(self) -> list[ChatMessage]:
        messages = [message.translated() for message in self.messages]
        if messages and self.tool_prompt and self.tools and self.tool_choice != "none":
            if self.continue_final_message:
                raise InvalidRequestError("tool_prompt", "cannot be added to a message that is continued")
            last, added = messages[-1], f"---\n{self.tool_prompt}"
            messages[-1] = replace(last, content=[*last.content, added] if last.images else f"{last.text}\n{added}")
        return messages

    def _choice_of_tools(self) -> dict[str, Any]:
        choice, fields = self.tool_choice, {"parallel_tool_calls": self.parallel_tool_calls}
        if isinstance(choice, NamedToolChoice):
            return {"tool_choice": "required", "allowed_tools": [choice.function.name], "parallel_tool_calls": False}
        if isinstance(choice, SubsetToolChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return {**fields, "tool_choice": choice.allowed_tools.mode, "allowed_tools": names}
        return {**fields, "tool_choice": choice}
