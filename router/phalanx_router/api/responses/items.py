"""Input items. Clients send back the items that they got, with whatever they have added, so unknown fields pass."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, Tag, TypeAdapter, field_validator, model_validator

from phalanx_router.api.common.fields import FAIL_FAST
from phalanx_router.api.common.http import Json
from phalanx_router.api.responses.tool_fields import ToolParams, by_type

_PACKED_PREFIX = "phalanx:"


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It hides nothing: `content` has the text."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def _unpack_reasoning(packed: str | None) -> str:
    if packed is None or not packed.startswith(_PACKED_PREFIX):
        return ""
    return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()


class ItemText(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ItemRefusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[
    Annotated[ItemText, Tag("ItemText")] | Annotated[ItemRefusal, Tag("ItemRefusal")],
    by_type(
        {"refusal": "ItemRefusal"},
        lambda given: "ItemText" if str(given.get("type")).endswith("text") else None,
        "only text is supported, and no images, audio or files",
    ),
]
_Parts = Annotated[list[_Part], FAIL_FAST]


def texts_of(content: str | list[ItemText | ItemRefusal] | None) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content or ()]


class _Item(BaseModel):
    id_prefix: ClassVar[str]
    id: str | None = None

    def listed(self, item_id: str) -> Json:
        """As it is stored, and as `input_items` lists it."""
        given = self.model_dump(mode="json", exclude_none=True)
        return {**given, **self._content(), "id": item_id, "status": "completed"}

    def _content(self) -> Json:
        return {}


class MessageItem(_Item):
    id_prefix = "msg"
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _Parts

    @model_validator(mode="before")
    @classmethod
    def _has_no_calls(cls, given: Any) -> Any:
        if isinstance(given, dict) and (given.get("tool_calls") or given.get("function_call")):
            raise ValueError("in this API a call is an item of its own, with the type function_call")
        return given

    def _content(self) -> Json:
        kind = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return {"content": [{**kind, "text": text} for text in texts_of(self.content)]}


class ReasoningItem(_Item):
    id_prefix = "rs"
    type: Literal["reasoning"]
    summary: _Parts | None = None
    content: _Parts | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """Another server's `encrypted_content` cannot be read, and then its summary stands in."""
        content, summary = ("\n".join(texts_of(parts)) for parts in (self.content, self.summary))
        return content or _unpack_reasoning(self.encrypted_content) or summary

    @field_validator("encrypted_content")
    @classmethod
    def _is_whole(cls, packed: str | None) -> str | None:
        _unpack_reasoning(packed)
        return packed

    def _content(self) -> Json:
        return {
            "summary": [{"type": "summary_text", "text": text} for text in texts_of(self.summary)],
            "content": [{"type": "reasoning_text", "text": text} for text in texts_of(self.content)],
        }


class FunctionCallItem(_Item):
    id_prefix = "fc"
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(_Item):
    id_prefix = "ctc"
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(_Item):
    id_prefix = "fco"
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | _Parts

    def _content(self) -> Json:
        if isinstance(self.output, str):
            return {}
        return {"output": [{"type": "input_text", "text": text} for text in texts_of(self.output)]}


class AdditionalToolsItem(_Item):
    id_prefix = "at"
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: ToolParams


class ItemReference(BaseModel):
    type: Literal["item_reference"] | None = None
    id: str


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | AdditionalToolsItem
_CLASS_NAMES = {
    "message": "MessageItem",
    "reasoning": "ReasoningItem",
    "function_call": "FunctionCallItem",
    "function_call_output": "CallOutputItem",
    "custom_tool_call": "CustomCallItem",
    "custom_tool_call_output": "CallOutputItem",
    "additional_tools": "AdditionalToolsItem",
    "item_reference": "ItemReference",
}


def _without_type(given: Json) -> str | None:
    if given.get("type") is not None:
        return None
    return "ItemReference" if given.keys() <= {"id", "type"} else "MessageItem"


_TaggedItem = (
    Annotated[MessageItem, Tag("MessageItem")]
    | Annotated[ReasoningItem, Tag("ReasoningItem")]
    | Annotated[FunctionCallItem, Tag("FunctionCallItem")]
    | Annotated[CustomCallItem, Tag("CustomCallItem")]
    | Annotated[CallOutputItem, Tag("CallOutputItem")]
    | Annotated[AdditionalToolsItem, Tag("AdditionalToolsItem")]
)
_BY_TYPE = by_type(_CLASS_NAMES, _without_type, f"an item's type must be one of {', '.join(_CLASS_NAMES)}")
InputItem = Annotated[_TaggedItem | Annotated[ItemReference, Tag("ItemReference")], _BY_TYPE]
STORED_ITEM: TypeAdapter[Item] = TypeAdapter(Annotated[_TaggedItem, _BY_TYPE])
