"""The body fields that declare tools and choose between them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from phalanx_router.api.common.fields import FAIL_FAST, Fields
from phalanx_router.api.common.http import Json
from phalanx_router.chat.types import MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS

_Name = Annotated[str, Field(min_length=1, max_length=MAX_TOOL_NAME_CHARACTERS)]


class _CallableTool(Fields):
    name: _Name
    description: str | None = None
    defer_loading: bool | None = Field(default=None, description="There is no tool search, so every tool is loaded.")
    allowed_callers: Annotated[list[Literal["direct"]], FAIL_FAST] | None = None


class FunctionToolParam(_CallableTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = Field(default=None, description="For hosted code that calls tools; there is none.")


class FreeTextFormat(Fields):
    type: Literal["text"]


class GrammarFormat(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomToolParam(_CallableTool):
    type: Literal["custom"]
    format: FreeTextFormat | GrammarFormat | None = None


class NamespaceToolParam(Fields):
    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: Annotated[list[FunctionToolParam | CustomToolParam], FAIL_FAST] = Field(max_length=MAX_TOOLS)


class HostedToolParam(BaseModel):
    """Any other type. Its other fields, which may hold credentials, are not kept."""

    type: str


def by_type(class_names: dict[Any, str], other: Callable[[Json], str | None], problem: str) -> Discriminator:
    """Picks a union's member by `type`, so that an error is about the member that was meant.

    Members are tagged with their classes' names, which errors leave out of a field's path.
    """

    def tag(given: Any) -> str | None:
        if isinstance(given, BaseModel):
            return type(given).__name__
        if not isinstance(given, dict) or not isinstance(given.get("type"), str | None):
            return None
        return class_names.get(given.get("type")) or other(given)

    return Discriminator(tag, custom_error_type="unknown_type", custom_error_message=problem)


ToolParam = Annotated[
    Annotated[FunctionToolParam, Tag("FunctionToolParam")]
    | Annotated[CustomToolParam, Tag("CustomToolParam")]
    | Annotated[NamespaceToolParam, Tag("NamespaceToolParam")]
    | Annotated[HostedToolParam, Tag("HostedToolParam")],
    by_type(
        {"function": "FunctionToolParam", "custom": "CustomToolParam", "namespace": "NamespaceToolParam"},
        lambda given: "HostedToolParam",
        "a tool is an object with a type",
    ),
]
ToolParams = Annotated[list[ToolParam], FAIL_FAST, Field(max_length=MAX_TOOLS)]


class ChosenTool(BaseModel):
    """Some clients repeat the tool's whole declaration here."""

    type: str
    name: str = ""
    namespace: str | None = None


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], FAIL_FAST] = Field(max_length=MAX_TOOLS)


ChosenTools = Annotated[
    Annotated[AllowedToolsChoice, Tag("AllowedToolsChoice")] | Annotated[ChosenTool, Tag("ChosenTool")],
    by_type({"allowed_tools": "AllowedToolsChoice"}, lambda given: "ChosenTool", "it is an object with a type"),
]
