"""The grammar of one call's arguments, in the way that the model writes them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from phalanx_router.chat.formats import LiteralArguments, TagArguments
from phalanx_router.chat.lexemes import ANY_TEXT, Lexemes
from phalanx_router.chat.patterns import KEY
from phalanx_router.chat.value_types import ALL_TYPES, Schema, alternatives, types_of
from phalanx_router.errors import InvalidRequestError, quoted
from phalanx_router.text.grammars import literal

_LISTING_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema", "$id"}
_RELATING_KEYWORDS = {
    "allOf", "anyOf", "oneOf", "not", "if", "$ref", "const", "enum", "minProperties", "maxProperties",
    "patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies",
}  # fmt: skip
_MAX_DEPTH = 6  # of values in Gemma's own spelling. Deeper ones are JSON, which the parser takes anywhere.

Member = Callable[[str | None, Any], str]  # from a key, or any key, and its schema


class ArgumentGrammar:
    def __init__(self, lexemes: Lexemes, style: LiteralArguments | TagArguments) -> None:
        self._lexemes, self._builder, self._style = lexemes, lexemes.builder, style
        self._root: Schema = {}
        self._has_any_value = False

    @cached_property
    def unchecked(self) -> str:
        """Well-formed arguments, whatever they are."""
        return self._rule("", {"type": "object"})

    def checked(self, tool: str, parameters: Schema) -> str:
        return self._rule(tool, self._builder.tool_schema(tool, parameters))

    def _rule(self, tool: str, schema: Schema) -> str:
        style, self._root = self._style, schema
        if isinstance(style, LiteralArguments) and style.is_json:
            return self._builder.json(schema)
        if isinstance(style, LiteralArguments) and style.quote:
            return self._quoted_value(schema, style.quote, depth=0)
        choices = alternatives(schema, schema)
        for keyword in sorted(_RELATING_KEYWORDS & {keyword for each in choices for keyword in each}):
            problem = f"has `{keyword}` at the top of its parameters, which this model's format cannot enforce"
            raise InvalidRequestError("tools", f"has the function {quoted(tool)}, which {problem}")
        if isinstance(style, TagArguments):
            bodies = [self._members(each, lambda key, value: self._tag(style, key, value), "") for each in choices]
        else:
            bodies = [f'"(" {self._members(each, self._keyword_argument, ", ")} ")"' for each in choices]
        return self._builder.rule(" | ".join(bodies))

    def _members(self, schema: Schema, member: Member, separator: str) -> str:
        """Listed properties in their order. Others are offered only if none is listed."""
        extra, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed = {**schema.get("properties", {})}
        listed |= {key: extra for key in required if key not in listed}
        rule, gap = self._builder.rule, literal(separator) if separator else ""
        if not listed and extra is not False:
            one = member(None, extra)
            return rule(f"({one} ({gap} {one})*)?")
        first = later = rule('""')  # the rest of the members, with none before them and with some
        for key, value in reversed([(key, value) for key, value in listed.items() if value is not False]):
            one, is_optional = member(key, value), key not in required
            first = rule(f"{one} {later}" + f" | {first}" * is_optional)
            later = rule(f"{gap} {one} {later}" + f" | {later}" * is_optional)
        return first

    def _spell(self, text: str, key: str | None, after: str = "") -> str:
        return self._lexemes.spell(text, {} if key is None else {KEY: key}, after)

    def _keyword_argument(self, key: str | None, schema: Any) -> str:
        return f"{self._spell(f'{KEY}=', key)} {self._builder.json(schema, self._root)}"

    def _tag(self, tags: TagArguments, key: str | None, schema: Any) -> str:
        choices = alternatives(schema, self._root)
        if len(choices) == 1 or not (tags.typed_openings or "string" in types_of(choices)):
            choices = [schema]
        bodies = []
        for each in choices:
            types = types_of(alternatives(each, self._root))
            if "string" in types:
                text = self._bare_string(each)
                end = tags.closing.strip().replace(KEY, key) if key else tags.closing.strip().partition(KEY)[0]
                value = self._spell(tags.closing, key, after=self._lexemes.without([end], text))
                bodies.append(f"{self._spell(tags.opening, key)} {value}")
            # Without a word for its type, any other value is among the strings already.
            for opening in (
                {tags.opening_of(kind) for kind in types - {"string"}}
                if types != ALL_TYPES or tags.typed_openings
                else ()
            ):
                value = self._builder.json(each, self._root)
                bodies.append(f"{self._spell(opening, key)} {value} {self._spell(tags.closing, key)}")
        return self._builder.rule(" | ".join(sorted(bodies)))

    def _bare_string(self, schema: Any) -> str:
        return ANY_TEXT if schema in (True, {}, {"type": "string"}) else self._builder.raw_string(schema, self._root)

    def _quoted_value(self, schema: Any, quote: str, depth: int) -> str:
        def member(key: str | None, inner: Any) -> str:
            return f"{self._spell(f'{KEY}:', key)} {self._quoted_value(inner, quote, depth + 1)}"

        bodies = []
        for each in alternatives(schema, self._root):
            kind, items = each.get("type"), each.get("items", {})
            if not each:
                bodies.append(self._any_quoted_value(quote))
            elif types_of([each]) == {"string"}:
                text = self._bare_string(each)
                bodies.append(
                    f"{self._spell(quote, None)} {self._spell(quote, None, self._lexemes.without([quote], text))}"
                )
            elif depth < _MAX_DEPTH and kind == "object" and each.keys() <= _LISTING_KEYWORDS:
                in_order = {**each, "properties": dict(sorted(each.get("properties", {}).items()))}  # as Gemma has them
                bodies.append(f'"{{" {self._members(in_order, member, ",")} "}}"')
            elif (
                depth < _MAX_DEPTH
                and kind == "array"
                and each.keys() <= {"type", "items"}
                and isinstance(items, Mapping)
            ):
                item = self._quoted_value(items, quote, depth + 1)
                bodies.append(f'"[" ({item} ("," {item})*)? "]"')
            else:
                bodies.append(self._builder.json(each, self._root))
        return self._builder.rule(" | ".join(bodies))

    def _any_quoted_value(self, quote: str) -> str:
        name = "any_value"
        if not self._has_any_value:
            self._has_any_value = True
            text = self._quoted_value({"type": "string"}, quote, depth=0)
            scalar, pair = (
                self._builder.json({"type": ["number", "boolean", "null"]}),
                f"{self._spell(f'{KEY}:', None)} {name}",
            )
            self._builder.define(
                name, f'{text} | {scalar} | "[" ({name} ("," {name})*)? "]" | "{{" ({pair} ("," {pair})*)? "}}"'
            )
        return name
