"""The tools and content blocks of a request to the Messages API."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from phalanx_router.api.common.fields import FAIL_FAST, Fields, hint
from phalanx_router.api.common.http import Json


class Cacheable(Fields):
    cache_control: Any = hint()  # every prefix is cached


class ClientTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Annotated[list[Json], FAIL_FAST] = Field(default=[], description="Added to the description.")
    strict: bool | None = None
    defer_loading: bool = Field(default=False, description="Left out of the prompt until a block refers to it.")
    allowed_callers: Annotated[list[Literal["direct"]], FAIL_FAST] = Field(default=["direct"], min_length=1)
    eager_input_streaming: bool | None = hint()  # arguments always stream as they come


class ServerTool(BaseModel):
    """One that Anthropic runs or defines. It is left out of the prompt, so its other fields are not read."""

    type: str = Field(pattern=r"^(mcp_toolset|tool_search_tool_[a-z0-9_]+|[a-z0-9_]+_[0-9]{8})$")
    name: str = ""


def _kind_of_tool(tool: Any) -> str:
    return "ServerTool" if isinstance(tool, dict) and tool.get("type") not in (None, "custom") else "ClientTool"


DeclaredTool = Annotated[
    Annotated[ClientTool, Tag("ClientTool")] | Annotated[ServerTool, Tag("ServerTool")], Discriminator(_kind_of_tool)
]


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Any = hint()  # of an earlier answer
    parsed_output: Any = hint()  # the SDK's own copy of `text`


class PlainTextSource(Fields):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class NoCitations(Fields):
    enabled: Literal[False] = False


class DocumentBlock(Cacheable):
    type: Literal["document"]
    source: PlainTextSource
    title: str = ""
    context: str = ""
    citations: NoCitations | None = None


class Base64ImageSource(Fields):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlImageSource(Fields):
    type: Literal["url"]
    url: str = Field(description="On a host in --allowed-image-hosts.")


class ImageTransformations(Fields):
    oversized_image: Literal["downsize"] = "downsize"  # the model's processor resizes every image


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[Base64ImageSource | UrlImageSource, Discriminator("type")]
    transformations: ImageTransformations | None = None


class ThinkingBlock(Cacheable):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Cacheable):
    type: Literal["redacted_thinking"]
    data: str = hint("")  # only Anthropic can read it


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Any = hint()


class ToolReferenceBlock(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str


ResultBlock = Annotated[TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock, Discriminator("type")]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[ResultBlock], FAIL_FAST] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolByName(Fields):
    type: Literal["tool_reference"]
    name: str


class ToolByValue(Fields):
    type: Literal["tool_definition"]
    definition: DeclaredTool


class ToolAdditionBlock(Cacheable):
    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolByValue, Discriminator("type")]


class ToolRemovalBlock(Cacheable):
    type: Literal["tool_removal"]
    tool: ToolByName


ContentBlock = Annotated[
    TextBlock
    | ImageBlock
    | DocumentBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ToolAdditionBlock
    | ToolRemovalBlock,
    Discriminator("type"),
]
