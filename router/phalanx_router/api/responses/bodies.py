"""The request bodies of the Responses API. Unknown fields are refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from phalanx_router.api.common.fields import FAIL_FAST, MAX_FIELDS, Fields, check_count, hint, lists_in
from phalanx_router.api.common.http import Json
from phalanx_router.api.common.sampling_fields import SamplingFields
from phalanx_router.api.responses.items import InputItem
from phalanx_router.api.responses.tool_fields import ChosenTools, ToolParams
from phalanx_router.chat.types import MAX_MESSAGES, MAX_TOOLS, ReasoningEffort
from phalanx_router.engine.types import ANY_OBJECT, Grammar, JsonSchema

_MAX_PARTS = 4 * MAX_MESSAGES
_Include = Literal[
    "reasoning.encrypted_content",
    "message.output_text.logprobs",
    # There are never any of these to include.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="The schema is enforced either way.")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("`schema` goes with the type json_schema, and with no other")
        if self.type == "json_schema":
            self.name = self.name or "response"
        return self

    def translated(self) -> Grammar | None:
        if self.schema_ is not None:
            return JsonSchema(self.schema_)
        return ANY_OBJECT if self.type == "json_object" else None


class TextOptions(Fields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Fields):
    effort: ReasoningEffort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None, description="The reasoning is returned whole, and never summarized."
    )
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponseBody(SamplingFields):
    model: str = ""
    input: str | Annotated[list[InputItem], FAIL_FAST, Field(max_length=MAX_MESSAGES)] = Field(
        default=[], examples=["Hello!"]
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: ToolParams = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = Field(default=None, ge=1)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Annotated[list[_Include], FAIL_FAST] = Field(default=[], max_length=100)
    top_logprobs: int = 0
    store: bool = True
    stream: bool = False
    metadata: dict[str, str] = Field(default={})
    background: Literal[False] = False
    n: Literal[1] = 1

    chat_template_kwargs: Json = Field(default={})
    continue_final_message: bool = False
    max_reasoning_tokens: int | None = None

    client_metadata: Json | None = hint()
    max_tool_calls: int | None = Field(default=None, description="A limit on hosted tools, which never run.")
    prompt_cache_key: str | None = hint()
    prompt_cache_options: Json | None = hint()
    prompt_cache_retention: str | None = hint()
    safety_identifier: str | None = hint()
    service_tier: str | None = hint()
    stream_options: Json | None = hint()
    user: str | None = hint()

    @field_validator("metadata", mode="before")
    @classmethod
    def _count_labels(cls, given: Any) -> Any:
        if isinstance(given, dict):
            check_count(len(given), MAX_FIELDS, "entries")
        return given

    @field_validator("input", "tools", mode="before")
    @classmethod
    def _count_parts_and_tools(cls, given: Any) -> Any:
        objects = given[:MAX_MESSAGES] if isinstance(given, list) else []
        check_count(sum(map(len, lists_in(objects, "content", "summary", "output"))), _MAX_PARTS, "content parts")
        inner = lists_in(objects, "tools")
        innermost = (tools for each in inner for tools in lists_in(each[:MAX_TOOLS], "tools"))
        check_count(sum(map(len, (*inner, *innermost))), 2 * MAX_TOOLS, "tools")
        return given


class ItemsQuery(Fields):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
