"""Writing a request's grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic_core
from llguidance import LLMatcher

from phalanx_router.errors import InvalidRequestError
from phalanx_router.requests import Grammar, JsonSchema, OneOf, Regex

MAX_GRAMMAR_CHARACTERS = 1 << 20

# Given a free choice of white space, a model can spend its whole answer on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def to_lark(grammar: Grammar) -> str:
    if isinstance(grammar, JsonSchema):
        source = f"start: {_json_rule(grammar.schema)}"
    elif isinstance(grammar, Regex):
        source = LLMatcher.grammar_from_regex(grammar.pattern)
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
    return source


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json_rule(schema: Mapping[str, Any] | bool | str) -> str:
    try:
        parsed = pydantic_core.from_json(schema) if isinstance(schema, str) else schema
        if parsed is not True and not isinstance(parsed, Mapping):
            raise InvalidRequestError("grammar", "must be a JSON schema that some value can match")
        return "%json " + json.dumps({**({} if parsed is True else parsed), "x-guidance": _JSON_STYLE}, allow_nan=False)
    except ValueError as error:
        raise InvalidRequestError("grammar", f"is not valid JSON: {error}") from error
