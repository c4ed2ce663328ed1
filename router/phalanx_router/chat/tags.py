"""Rewrites arguments that are written as tags into JSON, while they arrive. Values take their types from the schema."""

import json
import math
import re
from collections.abc import Sequence

from phalanx_router.chat.cursor import Cursor, Found, Reading, Sink
from phalanx_router.chat.formats import TagArguments, dumps
from phalanx_router.chat.literals import WORDS, escaped, parse_literal, read_literal
from phalanx_router.chat.patterns import KEY, Pattern, pattern
from phalanx_router.chat.value_types import ALL_TYPES, ValueType

_MAX_DEPTH = 32
_SCALAR = re.compile(r"\s{0,8}[\w.+-]{0,400}\s{0,8}")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_BRACKETS = {"{": "object", "[": "array"}


class TagReader:
    def __init__(
        self, cursor: Cursor, tags: TagArguments, call_ends: Sequence[Pattern], sink: Sink, exact: bool
    ) -> None:
        """`call_ends` are what may follow the last argument."""
        self._cursor, self._tags, self._call_ends, self._sink, self._exact = cursor, tags, call_ends, sink, exact
        self._types: dict[Pattern, set[str]] = {}  # that each opening stands for
        for json_type in sorted(ALL_TYPES):
            self._types.setdefault(pattern(tags.opening_of(json_type).lstrip(), exact), set()).add(json_type)
        self._openings = list(self._types)
        self._closing = pattern(tags.closing, exact)

    def read(self, parameters: ValueType) -> Reading[bool]:
        """Returns whether the arguments are whole."""
        return (yield from self._members(parameters, is_list=False, depth=0))

    def _members(self, holder: ValueType, is_list: bool, depth: int) -> Reading[bool]:
        cursor, separator = self._cursor, ""
        self._sink("[" if is_list else "{")
        while opening := (yield from cursor.match(self._openings, after_space=True)):
            key = opening.holes["key"].strip()
            self._sink(separator if is_list else f"{separator}{dumps(key)}: ")
            if not (yield from self._value(opening, holder.inner(None if is_list else key), depth)):
                return False
            separator = ", "
        ends = [self._closing] if depth else self._call_ends
        if not (yield from cursor.peek(ends, after_space=True)) and cursor.drop_cut([*self._openings, *ends]):
            return False
        self._sink("]" if is_list else "}")
        return True

    def _value(self, opening: Found, expected: ValueType, depth: int) -> Reading[bool]:
        cursor, types = self._cursor, expected.types & self._types[opening.pattern] or expected.types
        may_nest = self._tags.item_key and depth < _MAX_DEPTH and types != {"string"}
        if may_nest and (inner := (yield from cursor.peek(self._openings))):
            is_list = "object" not in types or ("array" in types and inner.holes["key"] == self._tags.item_key)
            is_whole = yield from self._members(expected, is_list, depth + 1)
            return is_whole and (yield from self._until_closed(lambda rest: None))
        brackets = [] if "string" in types else [pattern(sign) for sign in _BRACKETS]
        if bracket := (yield from cursor.match(brackets, after_space=True)):
            return (yield from self._bracketed(bracket.text[-1]))
        value = _BareValue(expected, types, self._sink)
        if (escape := self._tags.escape) and (yield from cursor.match([pattern(escape.open, exact=True)])):
            yield from cursor.until([pattern(escape.close, exact=True)], value.add)
        if is_closed := (yield from self._until_closed(value.add)):
            value.end()
        return is_closed

    def _bracketed(self, bracket: str) -> Reading[bool]:
        """A list or an object that is written badly makes for bad JSON, and the call goes on after it."""
        if not (yield from read_literal(self._cursor, bracket, "", self._sink)) and not self._cursor.unread:
            return False
        rest: list[str] = []
        is_closed = yield from self._until_closed(rest.append)
        self._sink("".join(rest).strip())
        return is_closed

    def _until_closed(self, sink: Sink) -> Reading[bool]:
        """A string may quote the format's own tags, so they close it only if the format goes on after them."""
        cursor = self._cursor
        if self._exact:
            return (yield from cursor.until([self._closing], sink)) is not None
        closers = [self._closing, *self._call_ends[:1]]  # models do forget the last argument's
        sequels = [*self._openings, *self._call_ends, *([self._closing] if KEY in self._tags.closing else [])]
        while found := (yield from cursor.until(closers, sink)):
            if (yield from cursor.peek(sequels, after_space=True)) and found.pattern is self._closing:
                return True
            if cursor.has_ended and cursor.next_word_at() == len(cursor.unread):
                return True
            sink(found.text)
        return not cursor.was_cut


class _BareValue:
    """Holds a value back while it may be something other than a string."""

    def __init__(self, expected: ValueType, types: frozenset[str], sink: Sink) -> None:
        """`types` are those of the expected ones that its opening tag allows."""
        self._expected, self._types, self._sink = expected, types, sink
        self._held: list[str] | None = []
        self._is_bracketed = False

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.append(text)
        if self._is_bracketed:
            return
        held = "".join(self._held)
        self._is_bracketed = _BRACKETS.get(held[:9].lstrip()[:1]) in self._types
        if not self._is_bracketed and (self._types == {"string"} or not _SCALAR.fullmatch(held)):
            self._sink('"' + escaped(held))
            self._held = None

    def end(self) -> None:
        if self._held is None:
            self._sink('"')
        else:
            text = "".join(self._held)
            self._sink((parse_literal(text) if self._is_bracketed else self._scalar(text.strip())) or dumps(text))

    def _scalar(self, text: str) -> str | None:
        """Its JSON, unless it is best read as a string."""
        types, word = self._types, WORDS.get(text, text)
        if not text and "string" not in types:  # where members are tags too, an empty list or object has none
            return "[]" if "array" in types else "{}" if "object" in types else None
        if word not in WORDS.values() and not _NUMBER.fullmatch(word):
            return None
        value = json.loads(word)
        if types == {"string"}:
            return None
        if "string" in types:
            return word if self._expected.allows(value) else None
        if isinstance(value, bool):
            return word if "boolean" in types else None
        if isinstance(value, float) and "number" not in types:
            return str(int(value)) if value.is_integer() else word if math.isfinite(value) else None
        return word
