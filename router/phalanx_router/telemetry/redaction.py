"""Taking a caller's text out of an error, for logs and spans.

An error about a request may quote it anywhere: a tool's name, a piece of a schema, a parser's complaint. Marking each
quotation would fail at the first one forgotten. So this keeps only what is known to be ours, the string literals of
the router's own code and pydantic's message templates, and puts a mark in place of all the rest.
"""

import re
import sys
from collections.abc import Collection, Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from pydantic_core._pydantic_core import list_all_errors

OMITTED = "..."

_OUR_MODULES = ("phalanx_router.", "phalanx.internal.")
_MAX_CHARACTERS = 400
_MAX_FIELD_PARTS = 16
_KEY_CHARACTERS = 3
_INDEX = re.compile("[0-9]{1,4}")  # a longer number is a key of the caller's
_WORD = re.compile(r"[\w-]+")


class _Literals(NamedTuple):
    names: frozenset[str]
    phrases: dict[str, list[tuple[str, bool]]]  # by their start, longest first, with whether they have several words


def redact_field(field: str, known_names: Collection[str] = ()) -> str:
    """Of `messages.2.content` all is kept. An unknown field's own name is not."""
    if field in known_names:
        return field
    names, parts = literals().names, field.split(".", _MAX_FIELD_PARTS)
    return ".".join(part if part in names or _INDEX.fullmatch(part) else "*" for part in parts)


def redact_problem(problem: str) -> str:
    """`names 'my_tool', which is not in `tools`` becomes `names '...', which is not in `tools``."""
    problem, phrases = problem[:_MAX_CHARACTERS], literals().phrases
    kept: list[str] = []
    start = 0
    while start < len(problem):
        candidates = phrases.get(problem[start : start + _KEY_CHARACTERS], ())
        if found := next((text for text, is_long in candidates if _fits(problem, start, text, is_long)), None):
            kept.append(found)
        elif not kept or kept[-1] is not OMITTED:
            kept.append(OMITTED)
        start += len(found) if found else 1
    return "".join(kept)


def _fits(problem: str, start: int, phrase: str, has_several_words: bool) -> bool:
    """A phrase of one word is likely to be in any text, so it counts only where a message begins."""
    if not problem.startswith(phrase, start) or not (has_several_words or start == 0):
        return False
    return not any(edge > 0 and _splits_a_word(problem, edge) for edge in (start, start + len(phrase)))


def _splits_a_word(text: str, place: int) -> bool:
    return place < len(text) and text[place - 1 : place + 1].isalnum()


@cache
def literals() -> _Literals:
    """Reads the compiled code of the router's modules, so call it once they are imported and before it serves."""
    found = {text for error in list_all_errors() for text in _template_parts(error)}
    for name, module in list(sys.modules.items()):
        if name.startswith(_OUR_MODULES) and (read_code := getattr(module.__loader__, "get_code", None)):
            found.update(_strings_of(read_code(name)))
    phrases: dict[str, list[tuple[str, bool]]] = {}
    for text in sorted(found, key=len, reverse=True):
        if " " in text and _KEY_CHARACTERS <= len(text) <= _MAX_CHARACTERS:
            phrases.setdefault(text[:_KEY_CHARACTERS], []).append((text, len(_WORD.findall(text)) > 1))
    names = {part for text in found for part in text.split(".") if _WORD.fullmatch(part) and not part.isdigit()}
    return _Literals(frozenset(names), phrases)


def _template_parts(error: Any) -> Iterator[str]:
    for kind in ("message_template_python", "message_template_json"):
        yield from re.split(r"\{\w+\}", error.get(kind) or "")


def _strings_of(constant: object) -> Iterator[str]:
    """The parts of an f-string are constants too, and so are the names of a class's fields."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings_of(each)
