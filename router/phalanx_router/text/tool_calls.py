"""Streaming tool-call parsers. The result does not depend on how the text is cut."""

import json
import re
from collections.abc import Container
from typing import Any, NamedTuple

from phalanx_router.text.detokenizer import possible_start

_HERMES, _HERMES_END, _MISTRAL, _LLAMA = "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"
_OPENINGS = (_HERMES, _MISTRAL, _LLAMA)
# Some tokenizers make these special tokens, which would be dropped from the text.
MARKERS = (*_OPENINGS, _HERMES_END, "[ARGS]", "[CALL_ID]")

_OPENING = re.compile("|".join(map(re.escape, _OPENINGS)))
_HERMES_CALL = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*?</tool_call>', re.DOTALL)  # the end is outside any string
_BETWEEN_CALLS = re.compile(r"(?:[\s;]|\[TOOL_CALLS\])*")
_MISTRAL_NAME = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_FORCED_HEAD = re.compile(r'[^{]*\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


class CallPiece(NamedTuple):
    name: str | None  # None continues the call before
    arguments: str


class FreeCallParser:
    """For a model that may call tools, in any of these ways, or just answer:

        Hermes, Qwen  <tool_call>{"name": ..., "arguments": ...}</tool_call>
        Llama 3       {"name": ..., "parameters": ...} as the whole answer, or after <|python_tag|>
        Mistral       [TOOL_CALLS][{"name": ..., "arguments": ...}], or [TOOL_CALLS]name[ARGS]{...}

    A call is held back until it is complete. What turns out not to be a call of a known function stays text.
    """

    def __init__(self, names: Container[str], several: bool) -> None:
        self._names, self._several = names, several
        self._held = ""
        self._has_output = self._has_called = self._follows_call = False

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        self._held += text
        content = ""
        calls: list[CallPiece] = []
        while True:
            length, may_be_call = self._next_span(last)
            if not length:
                return content, calls
            source, self._held = self._held[:length], self._held[length:]
            found = self._parse(source.strip()) if may_be_call else []
            if not found and (source.strip() or not self._follows_call):
                content += source
            if self._several or not self._has_called:
                calls += found if self._several else found[:1]
            self._has_output, self._has_called = True, self._has_called or bool(found)
            self._follows_call = bool(found)

    def _next_span(self, last: bool) -> tuple[int, bool]:
        """The length of what is complete at the start of the held text, and whether it may be a call."""
        held = self._held
        start = held.lstrip()
        if start.startswith(_HERMES) and _HERMES_END in start and (call := _HERMES_CALL.match(held)):
            return call.end(), True
        if start.startswith(_OPENINGS) or (start.startswith("{") and not self._has_output):
            return len(held) if last else 0, True
        # White space stays held, since it is dropped if a call follows.
        if opening := _OPENING.search(held):
            return len(held[: opening.start()].rstrip()), False
        return len(held if last else held[: possible_start(held, _OPENINGS)].rstrip()), False

    def _parse(self, source: str) -> list[CallPiece]:
        opening = _OPENING.match(source)
        body = source[opening.end() if opening else 0 :].removesuffix(_HERMES_END)
        try:
            calls = [_call(value) for value in _values(body)]
        except (ValueError, KeyError, TypeError, RecursionError):
            return []
        return calls if all(call.name in self._names for call in calls) else []


def _values(text: str) -> list[Any]:
    """The JSON values that follow each other in the text, with lists flattened."""
    values: list[Any] = []
    while text := _BETWEEN_CALLS.sub("", text, count=1):
        named = _MISTRAL_NAME.match(text)
        value, end = json.JSONDecoder().raw_decode(text, named.end() if named else 0)
        values += [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
        text = text[end:]
    return values


def _call(value: Any) -> CallPiece:
    name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    # Encoding finds the halves of surrogate pairs that escapes can make.
    return CallPiece(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode())


class ForcedCallParser:
    """For text that the FunctionCalls grammar has shaped. Arguments stream as they come."""

    def __init__(self) -> None:
        self._head = ""  # the text since the last call's arguments
        self._in_arguments = self._in_string = self._escaped = False
        self._depth = 0

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        pieces: list[CallPiece] = []
        for character in text:
            if not self._in_arguments:
                self._head += character
                if head := _FORCED_HEAD.fullmatch(self._head):
                    pieces.append(CallPiece(json.loads(head[1]), ""))
                    self._head, self._in_arguments = "", True
                continue
            name, arguments = pieces.pop() if pieces else (None, "")
            pieces.append(CallPiece(name, arguments + character))
            self._follow(character)
        return "", pieces

    def _follow(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            self._in_arguments = self._depth > 0
