"""The body fields that ask for structured output: `response_format`, `structured_outputs` and TGI's `grammar`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from phalanx_router.api.common.fields import Fields, Strings
from phalanx_router.api.common.http import Json
from phalanx_router.engine.types import ANY_OBJECT, Grammar, JsonSchema, Regex
from phalanx_router.errors import InvalidRequestError


class TgiGrammar(BaseModel):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str

    def translated(self) -> Grammar:
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise InvalidRequestError("grammar", "of type regex needs a string as its value")
            return Regex(self.value)
        if self.type == "json_schema" and isinstance(self.value, dict):
            return JsonSchema(self.value.get("schema", self.value))
        return JsonSchema(self.value)


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    schema_: Json | bool = Field(default=True, alias="schema")
    strict: bool = Field(default=True, description="The schema is enforced either way.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Json | str | None = Field(default=None, description="TGI's place for the schema or the regex.")

    def translated(self) -> Grammar | None:
        if self.type == "json_schema" and self.json_schema is not None and self.value is None:
            return JsonSchema(self.json_schema.schema_)
        if self.type != "text" and self.json_schema is None and self.value is not None:
            return TgiGrammar(type=self.type, value=self.value).translated()
        if self.type in ("text", "json_object") and self.json_schema is None and self.value is None:
            return ANY_OBJECT if self.type == "json_object" else None
        raise InvalidRequestError("response_format", f"has the wrong fields for the type {self.type}")


class StructuredOutputs(Fields):
    json_: Json | str | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = Field(default=None, description="In Lark or GBNF.")
