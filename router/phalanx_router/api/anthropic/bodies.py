"""The request bodies of the Messages API."""

from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, model_validator

from phalanx_router.api.anthropic.blocks import Cacheable, ContentBlock, DeclaredTool, TextBlock
from phalanx_router.api.common.fields import FAIL_FAST, Fields, Strings, check_count, hint, lists_in
from phalanx_router.api.common.http import Json
from phalanx_router.chat.types import MAX_MESSAGES, MAX_TOOLS

MAX_BLOCKS = 1 << 15
_MAX_EDITS = 16


class EffortConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class JsonOutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonOutputFormat | None = None


class MessageParam(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], FAIL_FAST] = ""
    clear_at: Literal["next_user_message", "never"] = Field(default="never", description="For a system message.")
    output_config: EffortConfig = Field(default=EffortConfig(), description="For a system message.")

    @model_validator(mode="after")
    def _check_fields_of_role(self) -> "MessageParam":
        if self.role != "system" and self.model_fields_set != {"role", "content"}:
            raise ValueError("unless its role is system, it must have a `content` and nothing else")
        return self

    @property
    def blocks(self) -> list[ContentBlock]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class UnnamedToolUse(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedToolUse(Fields):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = hint(False)  # the answer is one call


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted", "updates", "titles"] = Field(
        default="summarized", description="With any other value, the reasoning is only in the block's signature."
    )
    block_binding: Any = hint()  # signatures are not checked

    @model_validator(mode="after")
    def _check_budget(self) -> "ThinkingConfig":
        if (self.type == "enabled") != (self.budget_tokens is not None):
            raise ValueError("`budget_tokens` must be given with the type enabled, and with no other")
        return self


class AllTurns(Fields):
    type: Literal["all"]


class KeepThinkingEdit(Fields):
    """The one edit that leaves a conversation as it is."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | AllTurns


class ContextManagement(Fields):
    edits: Annotated[list[KeepThinkingEdit], FAIL_FAST] = Field(default=[], max_length=_MAX_EDITS)


class CountTokensBody(Cacheable):
    model: str = ""
    messages: Annotated[list[MessageParam], FAIL_FAST] = Field(min_length=1)
    system: str | Annotated[list[TextBlock], FAIL_FAST] = ""
    tools: Annotated[list[DeclaredTool], FAIL_FAST] = Field(default=[])
    tool_choice: Annotated[UnnamedToolUse | NamedToolUse, Discriminator("type")] = UnnamedToolUse(type="auto")
    mcp_servers: Annotated[list[Json], FAIL_FAST] = Field(default=[], description="Left out, like server tools.")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = Field(
        default=None, description="The older name of `output_config.format`."
    )
    context_management: ContextManagement | None = None
    speed: str | None = hint()

    @model_validator(mode="before")
    @classmethod
    def _count_parts(cls, given: Any) -> Any:
        messages = [*chain(*lists_in([given], "messages"))]
        check_count(len(messages), MAX_MESSAGES, "messages")
        check_count(sum(map(len, lists_in([given], "tools"))), MAX_TOOLS, "tools")
        blocks = [*chain(*lists_in([given], "system"), *lists_in(messages, "content"))]
        check_count(len(blocks) + sum(map(len, lists_in(blocks[:MAX_BLOCKS], "content"))), MAX_BLOCKS, "content blocks")
        return given


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(description="Lowered to the room that the input leaves.")
    stream: bool = False
    stop_sequences: Strings = Field(default=[])
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(default=0, description="0 is off.")
    thread: Json | None = Field(default=None, description="Refused, with the code that clients know.")
    metadata: Any = hint()
    service_tier: str | None = hint()
    inference_geo: str | None = hint()
    diagnostics: Any = hint()
