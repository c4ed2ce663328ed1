"""Custom tools take free text. Chat templates know only functions, so the text is a function's one string argument."""

import json
import re
from contextlib import suppress

import pydantic_core

from phalanx.internal.grammars import GrammarError
from phalanx_router.api.common.http import Json
from phalanx_router.api.responses.lark_regex import as_schema_pattern, lark_to_regex
from phalanx_router.api.responses.tool_fields import CustomToolParam, GrammarFormat
from phalanx_router.chat.types import FunctionTool
from phalanx_router.text.grammars import Place

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING_CHARACTERS = 64
_HEX, _HIGH_SURROGATE = "[0-9a-fA-F]", "u[dD][89abAB][0-9a-fA-F]{2}"
_UNFINISHED_ESCAPE = re.compile(rf"\\(u{_HEX}{{0,3}}|{_HIGH_SURROGATE}(\\(u{_HEX}{{0,3}})?)?)?")
_STRING_PIECE = re.compile(rf'[^"\\]+|"|\\({_HIGH_SURROGATE}\\u{_HEX}{{4}}|u{_HEX}{{4}}|.)?', re.DOTALL)


def as_function(name: str, tool: CustomToolParam) -> FunctionTool:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if isinstance(grammar := tool.format, GrammarFormat):
        try:
            pattern = (as_schema_pattern if grammar.syntax == "regex" else lark_to_regex)(grammar.definition)
        except GrammarError as error:
            raise Place(name).error(f"cannot be enforced: {error}") from None
        if grammar.syntax == "lark":
            text["description"] += f" It must match this Lark grammar:\n{grammar.definition}"
        text["pattern"] = f"^(?:{pattern})$"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return FunctionTool(name, tool.description, parameters, strict=True if "pattern" in text else None)


def arguments_of(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputDecoder:
    """Takes the text out of `{"input": "..."}` as that arrives. Arguments of another shape wait for `finish`."""

    def __init__(self) -> None:
        self._before: list[str] | None = []  # the arguments so far, until the string opens
        self._held = ""  # part of an escape
        self._is_closed = False

    def push(self, arguments: str) -> str:
        if self._before is not None:
            self._before.append(arguments)
            if len(self._before) > _MAX_OPENING_CHARACTERS:
                return ""
            if (opening := _OPENING.match(arguments := "".join(self._before))) is None:
                return ""
            self._before, arguments = None, arguments[opening.end() :]
        if self._is_closed:
            return ""
        source, self._held, texts = self._held + arguments, "", []
        for piece in _STRING_PIECE.finditer(source):
            if piece[0] == '"':
                self._is_closed = True
                break
            if _UNFINISHED_ESCAPE.fullmatch(source, piece.start()):
                self._held = source[piece.start() :]
                break
            texts.append(_unescaped(piece[0]))
        return "".join(texts)

    def finish(self, is_whole: bool) -> str:
        """A model that has named the argument otherwise, or written no JSON, still gets its text through."""
        arguments = "".join(self._before or ())
        try:
            parsed = pydantic_core.from_json(arguments)
        except ValueError:
            return arguments if is_whole else ""
        if isinstance(parsed, dict) and len(parsed) <= 1:
            parsed = next(iter(parsed.values()), "")
        elif isinstance(parsed, dict):
            parsed = parsed.get("input")
        return parsed if isinstance(parsed, str) else arguments


def _unescaped(piece: str) -> str:
    """An escape that JSON does not have stays as it was written."""
    if piece[0] == "\\":
        with suppress(ValueError):
            return str(pydantic_core.from_json(f'"{piece}"'))
    return piece
