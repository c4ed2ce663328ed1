"""Parses a chat answer into events of text, reasoning and tool calls, as it streams and however it is cut."""

import json
import secrets
import string
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from phalanx_router.chat.cursor import Cursor, Found, Reading
from phalanx_router.chat.formats import TagArguments
from phalanx_router.chat.literals import read_literal
from phalanx_router.chat.markers import CallMarkers, FormatMarkers
from phalanx_router.chat.patterns import MAX_SPACE
from phalanx_router.chat.tags import TagReader
from phalanx_router.chat.types import ArgumentsDelta, CallStart, ChatEvent, ReasoningDelta, TextDelta
from phalanx_router.chat.value_types import ValueType

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")


class Opening(Enum):
    """Where the prompt leaves the model."""

    IN_REASONING = auto()
    UNDECIDED = auto()
    AFTER_REASONING = auto()
    IN_TEXT = auto()


@dataclass(frozen=True)
class AnswerRules:
    markers: FormatMarkers
    opening: Opening = Opening.UNDECIDED
    tools: Mapping[str, ValueType] = field(default_factory=dict)  # the parameters of each that may be called
    allows_several_calls: bool = True
    has_answer_grammar: bool = False  # then the text is passed on as it is, and calls can only stand in its place


class AnswerParser:
    def __init__(self, rules: AnswerRules, cut_at_stops: Callable[[str, bool], tuple[str, bool]] | None = None) -> None:
        """`cut_at_stops` gets what follows the reasoning, and returns the part to parse and whether that is the end."""
        self.is_reasoning = rules.opening is Opening.IN_REASONING
        self.has_whole_calls = False
        self._rules, self._markers = rules, rules.markers
        self._cursor = Cursor(rules.tools)
        self._cut_at_stops, self._applies_stops = cut_at_stops, False
        self._events: list[ChatEvent] = []
        self._num_calls = 0
        self._space: list[str] = []  # waits for more of the same kind of text, and is dropped before anything else
        self._drops_space = False  # at the start of the reasoning
        self._follows_call = False  # with no text since
        self._reading = self._read()

    @property
    def can_close_reasoning(self) -> bool:
        """Whether the closing marker, written now, would be read as such."""
        return self.is_reasoning and not self._cursor.unread

    def push(self, text: str, last: bool = False, was_cut: bool = False) -> list[ChatEvent]:
        self._feed(text, last, was_cut)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _feed(self, text: str, last: bool, was_cut: bool) -> None:
        is_stopped = False
        if self._applies_stops and self._cut_at_stops:
            text, is_stopped = self._cut_at_stops(text, last)
        self._cursor.unread += text
        self._cursor.has_ended, self._cursor.was_cut = last or is_stopped, was_cut or is_stopped

    def _read(self) -> Reading[None]:
        cursor, markers, opening = self._cursor, self._markers, self._rules.opening
        if opening is Opening.IN_REASONING:
            yield from self._read_reasoning()
        elif opening is Opening.UNDECIDED and markers.exact:
            yield from self._read_any_reasoning()
        if opening is not Opening.IN_TEXT:
            yield from self._read_unplanned_reasoning()
        is_in_text = opening is Opening.IN_TEXT or (yield from cursor.match(markers.text_open, after_space=True))

        self._applies_stops = True  # also to what has come and is still unread
        self._feed(cursor.take(len(cursor.unread)), cursor.has_ended, cursor.was_cut)
        yield from self._read_answer(may_start_with_call=not is_in_text)
        if not self._follows_call:
            self._emit(TextDelta, "".join(self._space))

    def _read_answer(self, may_start_with_call: bool) -> Reading[None]:
        cursor, markers = self._cursor, self._markers
        if self._rules.has_answer_grammar:  # what looks like any other marker is a part of the text
            marks = markers.text_close
        else:
            marks = [*markers.calls_in_text, *markers.framing, *markers.special_tokens]
        found = yield from cursor.match(markers.calls_at_start if may_start_with_call else [], after_space=True)
        while found := found or (yield from cursor.until(marks, self._text)):
            mark, found = found, None
            if mark.pattern in markers.calls:
                if (yield from self._read_calls(mark, self._text)):
                    yield from self._read_unplanned_reasoning()
            elif mark.pattern in markers.framing and not markers.exact:  # another part of the answer begins
                yield from self._read_unplanned_reasoning()
                found = yield from cursor.match(markers.calls_at_start, after_space=True)

    def _read_unplanned_reasoning(self) -> Reading[None]:
        """Without a grammar, a model may think again, or although it was told not to."""
        while not self._markers.exact and (yield from self._read_any_reasoning()):
            pass

    def _read_any_reasoning(self) -> Reading[bool]:
        """Some models say that they will not think by writing the closing marker alone."""
        markers = self._markers
        marks = markers.reasoning_open + ([] if markers.exact else markers.reasoning_close)
        if (found := (yield from self._cursor.match(marks, after_space=True))) is None:
            return False
        yield from self._read_reasoning() if found.pattern in markers.reasoning_open else self._skip_gap()
        return True

    def _read_reasoning(self) -> Reading[None]:
        cursor, markers = self._cursor, self._markers
        marks = [*markers.reasoning_close, *markers.calls_in_reasoning, *markers.special_tokens]
        self.is_reasoning, self._drops_space, self._space = True, True, []
        while found := (yield from cursor.until(marks, self._reasoning)):
            if found.pattern in markers.reasoning_close:
                break
            if found.pattern in markers.calls:
                self.is_reasoning = False  # so the limit on reasoning cannot cut a call in two
                self._drops_space = yield from self._read_calls(found, self._reasoning)
                self.is_reasoning = True
        self.is_reasoning, self._drops_space, self._space = False, False, []
        yield from self._skip_gap()

    def _skip_gap(self) -> Reading[None]:
        """The white space after the reasoning, less the indentation of a free text's first line."""
        cursor = self._cursor
        _, line_break, indentation = (yield from cursor.collect()).rpartition("\n")
        if line_break and cursor.unread and not self._rules.has_answer_grammar:
            cursor.unread = indentation[:MAX_SPACE] + cursor.unread

    def _read_calls(self, opening: Found, as_text: Callable[[str], None]) -> Reading[bool]:
        """Read a run of calls. Returns false if it was none, and has been passed on as text."""
        markers = self._markers.calls[opening.pattern]
        found: Found | None = opening
        while found:
            if "name" in found.holes:
                yield from self._read_call(found.holes["name"], markers)
            elif not (yield from self._read_envelope(found, as_text)):
                return False
            found = yield from self._read_to_next_call(markers)
        return True

    def _read_to_next_call(self, markers: CallMarkers) -> Reading[Found | None]:
        """Takes whichever closing markers the model has written, and then the opening of a further call, if any."""
        cursor, closers = self._cursor, markers.closers
        while found := (yield from cursor.match(markers.sequels + closers, after_space=True)):
            if found.pattern in markers.sequels:
                return found
            closers = closers[closers.index(found.pattern) + 1 :]
        cursor.drop_cut(markers.sequels + closers)
        return None

    def _read_call(self, name: str, markers: CallMarkers) -> Reading[None]:
        cursor, inner, sink = self._cursor, markers.format.arguments, self._start_call(name)
        if isinstance(inner, TagArguments):
            reading = TagReader(cursor, inner, markers.ends, sink, self._markers.exact).read(self._rules.tools[name])
        else:
            reading = read_literal(cursor, "{", inner.quote, sink)
        is_whole = yield from reading
        if not self._is_surplus_call:
            self.has_whole_calls = is_whole

    def _read_envelope(self, opening: Found, as_text: Callable[[str], None]) -> Reading[bool]:
        """Calls whose name does not come first are held until their JSON is whole."""
        cursor, pieces = self._cursor, list[str]()
        with cursor.recording() as taken:
            yield from read_literal(cursor, opening.text[-1], "", pieces.append)
        if (calls := _calls_in("".join(pieces), self._rules.tools)) is None:
            as_text(opening.text + "".join(taken))
            return False
        for name, arguments in calls:
            self._start_call(name)(arguments)
            self.has_whole_calls |= not self._is_surplus_call
        return True

    @property
    def _is_surplus_call(self) -> bool:
        """Whether the last call that started is one too many, and is dropped."""
        return self._num_calls > 1 and not self._rules.allows_several_calls

    def _start_call(self, name: str) -> Callable[[str], None]:
        """Returns what takes its arguments."""
        self._space, self._follows_call = [], True
        self._num_calls += 1
        if self._is_surplus_call:
            return lambda text: None
        self._events.append(CallStart(_new_call_id(), name))
        return lambda text: self._emit(ArgumentsDelta, text)

    def _text(self, text: str) -> None:
        if self._markers.calls and not self._rules.has_answer_grammar:  # white space before a call is not text
            text = self._hold_space(text)
        self._follows_call &= not text
        self._emit(TextDelta, text)

    def _reasoning(self, text: str) -> None:
        self._emit(ReasoningDelta, self._hold_space(text))

    def _hold_space(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._space.append(text)
            return ""
        ready = words.lstrip() if self._drops_space else "".join(self._space) + words
        self._space, self._drops_space = [text[len(words) :]], False
        return ready

    def _emit(self, kind: type[TextDelta | ReasoningDelta | ArgumentsDelta], text: str) -> None:
        if text and self._events and isinstance(previous := self._events[-1], kind):
            self._events[-1] = kind(previous.text + text)
        elif text:
            self._events.append(kind(text))


def _calls_in(envelope: str, tools: Container[str]) -> list[tuple[str, str]] | None:
    try:
        parsed = json.loads(envelope)
        calls = [_call_in(each) for each in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return calls if calls and all(name in tools for name, _ in calls) else None


def _call_in(value: Any) -> tuple[str, str]:
    value = value["function"] if isinstance(value.get("function"), dict) else value
    name = next((value[key] for key in _NAME_KEYS if key in value), None)
    arguments = next((value[key] for key in _ARGUMENT_KEYS if key in value), None) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    # Encoding finds the halves of surrogate pairs that escapes can make.
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


def _new_call_id() -> str:
    """Mistral's templates insist on nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
