"""OpenAI's request bodies, with the extensions that other servers have made common. Unknown fields are refused."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from phalanx_router.engine.types import MAX_MESSAGES
from phalanx_router.text.validation import MAX_LISTED_TOKENS

# Or a long list of wrong items would be reported item by item.
_FAIL_FAST = Field(fail_fast=True)
_Strings = Annotated[list[str], _FAIL_FAST]
_TokenIds = Annotated[list[StrictInt], _FAIL_FAST]
_TextsOrIds = str | _Strings | _TokenIds | Annotated[list[_TokenIds], _FAIL_FAST]
_Schema = dict[str, Any]
MAX_FIELDS = 100
_MAX_EMBEDDING_INPUTS = 2048  # as at OpenAI


def _check_count(count: int, most: int, things: str) -> None:
    """Bodies are validated on the event loop, at microseconds per object or error, so these are counted first."""
    if count > most:
        raise ValueError(f"it has more than {most} {things}")


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        _check_count(len(given), MAX_FIELDS, "fields")
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Puts the usage so far in every chunk.")
    include_obfuscation: Literal[False] = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    schema_: _Schema | bool = Field(default=True, alias="schema")
    strict: bool = Field(default=True, description="The schema is enforced either way.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: _Schema | str | None = Field(default=None, description="TGI's place for the schema or the regex.")


class StructuredOutputs(Fields):
    json_: _Schema | str | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: _Strings | None = None


class SamplingFields(Fields):
    """These are also the sampling parameters of Triton's language models."""

    max_tokens: int | None = None
    n: int = 1
    stop: str | _Strings = []
    temperature: float = 1.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    response_format: ResponseFormat | None = None

    top_k: int = Field(default=0, ge=-1, description="0 and -1 are off.")
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    priority: int = Field(default=0, description="From -100 to 100; lower goes first.")
    stop_token_ids: _TokenIds = []
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: _Strings | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, given: Any) -> Any:
        if isinstance(given, dict):
            _check_count(len(given), MAX_LISTED_TOKENS, "entries")
        return given

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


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
            _check_count(len(given), _MAX_EMBEDDING_INPUTS, "items")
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
    parameters: _Schema = {}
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
    content: str | Annotated[list[TextPart], _FAIL_FAST] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], _FAIL_FAST] | None = None
    tool_call_id: str | None = None


class ChatBody(SharedBody):
    messages: Annotated[list[Message], _FAIL_FAST] = Field(
        max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hello!"}]]
    )
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[list[Tool], _FAIL_FAST] = Field(default=[], max_length=512)
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False

    @field_validator("messages", mode="before")
    @classmethod
    def _count_parts_and_calls(cls, given: Any) -> Any:
        if isinstance(given, list):
            messages = (message for message in given[:MAX_MESSAGES] if isinstance(message, dict))
            values = (message.get(key) for message in messages for key in ("content", "tool_calls"))
            count = sum(len(value) for value in values if isinstance(value, list))
            _check_count(count, MAX_MESSAGES, "content parts and tool calls")
        return given
