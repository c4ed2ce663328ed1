"""Taking a caller's text out of an error, for logs and spans.

An error about a request may quote it anywhere: a tool's name, a piece of a schema, a parser's complaint. Marking each
quotation would fail at the first one forgotten. So this keeps only what is known to be ours, the string literals of
the router's own code and pydantic's message templates, and puts a mark in place of all the rest.
"""

import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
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
    names, parts = _literals().names, field.split(".", _MAX_FIELD_PARTS)
    return ".".join(part if part in names or _INDEX.fullmatch(part) else "*" for part in parts)


def redact_problem(problem: str) -> str:
    """`names 'my_tool', which is not in `tools`` becomes `names '...', which is not in `tools``."""
    problem, phrases = problem[:_MAX_CHARACTERS], _literals().phrases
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
def _literals() -> _Literals:
    found = {text for error in list_all_errors() for text in _template_parts(error)}
    for name, module in list(sys.modules.items()):
        if name.startswith(_OUR_MODULES):
            found.update(_strings_of(tuple(_definitions(module))))
    phrases: dict[str, list[tuple[str, bool]]] = {}
    for text in sorted(found, key=len, reverse=True):
        if " " in text and _KEY_CHARACTERS <= len(text) <= _MAX_CHARACTERS:
            phrases.setdefault(text[:_KEY_CHARACTERS], []).append((text, len(_WORD.findall(text)) > 1))
    names = {part for text in found for part in text.split(".") if _WORD.fullmatch(part) and not part.isdigit()}
    return _Literals(frozenset(names), phrases)


def _definitions(module: ModuleType) -> Iterator[object]:
    """Its constants, functions, methods and names of fields. Not its variables, which may hold a caller's text."""
    for name, value in vars(module).items():
        if name.isupper():
            yield value
        elif isinstance(value, type) and value.__module__ == module.__name__:
            yield from inspect.get_annotations(value)
            yield from (each for key, each in vars(value).items() if not key.startswith("__") or callable(each))
        elif inspect.isroutine(value) and getattr(value, "__module__", None) == module.__name__:
            yield inspect.unwrap(value)


def _template_parts(error: Any) -> Iterator[str]:
    for kind in ("message_template_python", "message_template_json"):
        yield from re.split(r"\{\w+\}", error.get(kind) or "")


def _strings_of(value: object) -> Iterator[str]:
    """The parts of an f-string are among a function's constants."""
    parts: Iterable[object] = ()
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        parts = value.co_consts
    elif isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, tuple | frozenset):
        parts = value
    elif isinstance(value, FunctionType):
        parts = (value.__code__, getattr(value, "__wrapped__", None))
    elif isinstance(value, classmethod | staticmethod):
        parts = (value.__func__,)
    elif isinstance(value, property):
        parts = (value.fget,)
    for part in parts:
        yield from _strings_of(part)
