"""OpenAI's request bodies, with the extensions that other servers have made common. Unknown fields are refused."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, Field, StrictInt, field_validator

from phalanx_router.api.common.fields import FAIL_FAST, Fields, Strings, TokenIds, check_count
from phalanx_router.api.common.http import Json
from phalanx_router.api.common.sampling_fields import SamplingFields
from phalanx_router.engine.types import MAX_MESSAGES

_TextsOrIds = str | Strings | TokenIds | Annotated[list[TokenIds], FAIL_FAST]
_MAX_EMBEDDING_INPUTS = 2048  # as at OpenAI


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Puts the usage so far in every chunk.")
    include_obfuscation: Literal[False] = False


class AddressedBody(Fields):
    model: str = ""
    user: str = Field(default="", description="The caller's own label. It changes nothing, and is not recorded.")


class EmbeddingBody(AddressedBody):
    input: _TextsOrIds = Field(examples=["A cat sat on the mat."])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _count_inputs(cls, given: Any) -> Any:
        if isinstance(given, list) and given and not isinstance(given[0], int):
            check_count(len(given), _MAX_EMBEDDING_INPUTS, "items")
        return given

    @property
    def inputs(self) -> Sequence[str | Sequence[int]]:
        if isinstance(self.input, str) or not self.input or isinstance(self.input[0], int):
            return [cast(str | list[int], self.input)]
        return self.input


class SharedBody(AddressedBody, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(SharedBody):
    prompt: _TextsOrIds = Field(examples=["Once upon a time"])
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None


class Function(Fields):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: Json = Field(default={})
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Fields):
    name: str


class NamedToolChoice(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


# Clients send back the messages that they got, with whatever their library has added to them.
class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], FAIL_FAST] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] | None = None
    tool_call_id: str | None = None


class ChatBody(SharedBody):
    messages: Annotated[list[Message], FAIL_FAST] = Field(
        max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hello!"}]]
    )
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[list[Tool], FAIL_FAST] = Field(default=[], max_length=512)
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})
    store: Literal[False] = False

    @field_validator("messages", mode="before")
    @classmethod
    def _count_parts_and_calls(cls, given: Any) -> Any:
        if isinstance(given, list):
            messages = (message for message in given[:MAX_MESSAGES] if isinstance(message, dict))
            values = (message.get(key) for message in messages for key in ("content", "tool_calls"))
            count = sum(len(value) for value in values if isinstance(value, list))
            check_count(count, MAX_MESSAGES, "content parts and tool calls")
        return given
