"""Structured output: builds one grammar, in llguidance's Lark, from JSON schemas, regexes, choices and rules."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic_core
from llguidance import regex_to_lark

from phalanx_router.engine.types import Grammar, JsonSchema, LarkGrammar, OneOf, Regex
from phalanx_router.errors import InvalidRequestError

MAX_GRAMMAR_CHARACTERS = 1 << 20

# Given a free choice of white space, a model can spend its whole answer on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_LARGEST_EXACT_INTEGER = 2**53
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}


@dataclass(frozen=True)
class LarkSource:
    text: str  # what the shard compiles
    field: str = "grammar"  # blamed for a fault of the whole


class LarkBuilder:
    """Its methods add definitions and return their names, which begin with `r_` or `T_`."""

    def __init__(self, added_tokens: Iterable[str]) -> None:
        self._added_tokens = added_tokens
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._field = "grammar"

    def answer(self, grammar: Grammar) -> str:
        if isinstance(grammar, JsonSchema):
            return self.rule(_json_rule(grammar.schema))
        if isinstance(grammar, Regex):
            return self.rule(f"/{regex_to_lark(grammar.pattern)}/")
        if isinstance(grammar, LarkGrammar):
            return self.rule(f"%lark {{\n{grammar.source}\n}}")
        assert isinstance(grammar, OneOf)
        if not grammar.texts:
            raise InvalidRequestError("grammar", "needs at least one choice")
        return self.rule(self.terminal(" | ".join(map(literal, grammar.texts))))

    def tool_schema(self, tool: str, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        """A plain list of parameters is taken to be complete, or a model would add some that the function lacks."""
        self._field = "tools"
        named, required = schema.get("properties") if schema else {}, schema.get("required", [])
        is_complete = (
            schema.keys() <= _PLAIN_KEYWORDS
            and isinstance(named, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in named for name in required)
        )
        return {**schema, "type": "object", **({"additionalProperties": False} if is_complete else {})}

    def json(self, schema: Mapping[str, Any] | bool, root: Mapping[str, Any] | None = None) -> str:
        """JSON that fits a result of `tool_schema`, or a part of `root`, which is one."""
        if root is not None and isinstance(schema, Mapping):
            schema = {**schema, **{key: root[key] for key in ("$defs", "definitions") if key in root}}
        return self.rule(_json_rule(schema))

    def raw_string(self, schema: Mapping[str, Any]) -> str:
        """A terminal for the text of a string that fits the schema, with no quotes or escapes."""
        parts = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        if pattern := schema.get("pattern"):
            before, after = "" if pattern[0] == "^" else "(?s:.*)", "" if pattern[-1] == "$" else "(?s:.*)"
            parts.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
        return self.terminal(" & ".join(parts))

    def rule(self, body: str, lazy: bool = False) -> str:
        return self._name("r_", "[lazy]" if lazy else "", body)

    def terminal(self, body: str) -> str:
        return self._name("T_", "", body)

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def finish(self, start: str) -> LarkSource:
        """`start` is the body of the first rule."""
        text = "\n".join([f"start: {start}", *self._lines])
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(self._field, f"is longer than {MAX_GRAMMAR_CHARACTERS} characters")
        # Where a grammar leaves no choice, llguidance tokenizes the text itself, and would take these for tokens.
        unescaped = text.replace("\\", "")
        if any(token in unescaped for token in self._added_tokens if token.strip()):
            text = _NO_FORCING + text
        return LarkSource(text, self._field)

    def _name(self, prefix: str, options: str, body: str) -> str:
        key = (prefix, options, body)
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.define(self._names[key] + options, body)
        return self._names[key]


def to_lark(grammar: Grammar, added_tokens: Iterable[str]) -> str:
    builder = LarkBuilder(added_tokens)
    if isinstance(grammar, JsonSchema | Regex | OneOf | LarkGrammar):
        return builder.finish(builder.answer(grammar)).text
    heads = {name: literal(f'{{"name": {literal(name)}, "arguments": ') for name in grammar.schemas}
    call = builder.rule(" | ".join(f'{heads[name]} {builder.json(s)} "}}"' for name, s in grammar.schemas.items()))
    return builder.finish(f'"[" {call} (", " {call})* "]"' if grammar.several else f'"[" {call} "]"').text


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json_rule(schema: Mapping[str, Any] | bool | str) -> str:
    try:
        parsed = pydantic_core.from_json(schema) if isinstance(schema, str) else schema
        if parsed is not True and not isinstance(parsed, Mapping):
            raise InvalidRequestError("grammar", "must be a JSON schema that some value can match")
        _check_constants(parsed)
        return "%json " + json.dumps({**({} if parsed is True else parsed), "x-guidance": _JSON_STYLE}, allow_nan=False)
    except ValueError as error:
        raise InvalidRequestError("grammar", f"is not valid JSON: {error}") from error


def _check_constants(value: Any, is_constant: bool = False) -> None:
    """llguidance holds numbers as doubles, and would write the nearest one."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            _check_constants(item, is_constant or (key in ("const", "enum")))
    elif isinstance(value, list):
        for item in value:
            _check_constants(item, is_constant)
    elif is_constant and isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        raise InvalidRequestError("grammar", f"has the constant {value}; integers above 2**53 cannot be enforced")
