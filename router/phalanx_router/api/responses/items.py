"""Input items. Clients send back the items that they got, with whatever they have added, so unknown fields pass."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, Tag, TypeAdapter, field_validator, model_validator

from phalanx_router.api.common.fields import FAIL_FAST
from phalanx_router.api.common.http import Json
from phalanx_router.api.common.image_fields import ONLY_TEXT_AND_IMAGES, ImageDetail, image_part
from phalanx_router.api.responses.tool_fields import ToolParams, by_type
from phalanx_router.chat.types import ImagePart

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


class ItemImage(BaseModel):
    type: Literal["input_image"]
    image_url: str = Field(description="A data URL, or an http or https one on a host in --allowed-image-hosts.")
    detail: ImageDetail | None = Field(default=None, description="`low` shrinks the image; the others leave it.")

    @model_validator(mode="before")
    @classmethod
    def _names_no_file(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("file_id"):
            raise ValueError("this server stores no files, so give `image_url` in place of `file_id`")
        return given


def _if_text(given: Json) -> str | None:
    return "ItemText" if str(given.get("type")).endswith("text") else None


_Words = Annotated[ItemText, Tag("ItemText")] | Annotated[ItemRefusal, Tag("ItemRefusal")]
_Texts = Annotated[
    list[Annotated[_Words, by_type({"refusal": "ItemRefusal"}, _if_text, "reasoning has only text")]], FAIL_FAST
]
_Part = Annotated[
    _Words | Annotated[ItemImage, Tag("ItemImage")],
    by_type({"refusal": "ItemRefusal", "input_image": "ItemImage"}, _if_text, ONLY_TEXT_AND_IMAGES),
]
_Parts = Annotated[list[_Part], FAIL_FAST]


def _texts_of(parts: list[ItemText | ItemRefusal] | None) -> list[str]:
    return [part.text for part in parts or ()]


def parts_of(content: str | _Parts) -> list[str | ImagePart]:
    if isinstance(content, str):
        return [content]
    return [image_part(part.image_url, part.detail) if isinstance(part, ItemImage) else part.text for part in content]


def _listed_parts(content: str | _Parts, kind_of_text: Json) -> list[Json]:
    if isinstance(content, str):
        return [{**kind_of_text, "text": content}]
    return [
        {**part.model_dump(), "detail": part.detail or "auto"}
        if isinstance(part, ItemImage)
        else {**kind_of_text, "text": part.text}
        for part in content
    ]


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

    def continued(self, rest: "MessageItem") -> "MessageItem":
        """With the text that the model has added to it."""
        added = "".join(part for part in parts_of(rest.content) if isinstance(part, str))
        parts = [ItemText(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        start = max((index + 1 for index, part in enumerate(parts) if isinstance(part, ItemImage)), default=0)
        text = "\n".join(part.text for part in parts[start:] if not isinstance(part, ItemImage)) + added
        return MessageItem(role=self.role, content=[*parts[:start], ItemText(type="text", text=text)])

    def _content(self) -> Json:
        kind = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return {"content": _listed_parts(self.content, kind)}


class ReasoningItem(_Item):
    id_prefix = "rs"
    type: Literal["reasoning"]
    summary: _Texts | None = None
    content: _Texts | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """Another server's `encrypted_content` cannot be read, and then its summary stands in."""
        content, summary = ("\n".join(_texts_of(parts)) for parts in (self.content, self.summary))
        return content or _unpack_reasoning(self.encrypted_content) or summary

    @field_validator("encrypted_content")
    @classmethod
    def _is_whole(cls, packed: str | None) -> str | None:
        _unpack_reasoning(packed)
        return packed

    def _content(self) -> Json:
        return {
            "summary": [{"type": "summary_text", "text": text} for text in _texts_of(self.summary)],
            "content": [{"type": "reasoning_text", "text": text} for text in _texts_of(self.content)],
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
        return {"output": _listed_parts(self.output, {"type": "input_text"})}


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
