"""Structured output: compiles a JSON schema, regex, choice or forced tool call to llguidance's Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core
from llguidance import regex_to_lark

from phalanx_router.engine.types import Grammar, JsonSchema, OneOf, Regex
from phalanx_router.errors import InvalidRequestError

MAX_GRAMMAR_CHARACTERS = 1 << 20

# Given a free choice of white space, a model can spend its whole answer on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_LARGEST_EXACT_INTEGER = 2**53


def to_lark(grammar: Grammar, added_tokens: Iterable[str]) -> str:
    if isinstance(grammar, JsonSchema):
        source = f"start: {_json_rule(grammar.schema)}"
    elif isinstance(grammar, Regex):
        source = f"start: /{regex_to_lark(grammar.pattern)}/"
    elif isinstance(grammar, OneOf):
        if not grammar.texts:
            raise InvalidRequestError("grammar", "needs at least one choice")
        source = "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, grammar.texts))
    else:
        heads = [_literal(f'{{"name": {_literal(name)}, "arguments": ') for name in grammar.schemas]
        rules = [
            'start: "[" call (", " call)* "]"' if grammar.several else 'start: "[" call "]"',
            "call: " + " | ".join(f'{head} arguments_{index} "}}"' for index, head in enumerate(heads)),
            *(f"arguments_{index}: {_json_rule(schema)}" for index, schema in enumerate(grammar.schemas.values())),
        ]
        source = "\n".join(rules)
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequestError("grammar", f"is longer than {MAX_GRAMMAR_CHARACTERS} characters")
    # Where a grammar leaves no choice, llguidance tokenizes the text itself, and would take these for tokens.
    unescaped = source.replace("\\", "")
    return _NO_FORCING + source if any(token in unescaped for token in added_tokens if token.strip()) else source


def _literal(text: str) -> str:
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
