"""A model's output format as data. The parser, the grammar and the written form of a call all come from it.

Its texts are patterns: see patterns.py. An answer is

    [reasoning.open REASONING reasoning.close] [text.open TEXT] (text.close | before_calls CALLS)
    CALLS = first ARGUMENTS (between ARGUMENTS)* last
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from phalanx_router.chat.patterns import ID, INDEX, KEY, NAME

JSON_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"
}  # fmt: skip


class Markers(NamedTuple):
    open: str
    close: str


NO_MARKERS = Markers("", "")


@dataclass(frozen=True)
class LiteralArguments:
    """One bracketed value: JSON's {"a": "x"}, Python's (a="x"), or Gemma's {a:<|"|>x<|"|>}."""

    brackets: str = "{}"
    quote: str = ""  # stands around strings that have no escapes; keys are then bare

    @property
    def is_json(self) -> bool:
        return self == LiteralArguments()

    def write(self, arguments: Mapping[str, Any]) -> str:
        if self.brackets == "()":
            return f"({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"
        return self._quoted(arguments) if self.quote else dumps(arguments)

    def _quoted(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{','.join(f'{key}:{self._quoted(item)}' for key, item in value.items())}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self._quoted, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else dumps(value)


@dataclass(frozen=True)
class TagArguments:
    """Each argument stands between two texts. A string is written as it is, so only the schema tells 7 from "7"."""

    opening: str
    closing: str
    typed_openings: Mapping[str, str] = field(default_factory=dict)  # by JSON type, where it differs from a string's
    item_key: str = ""  # if lists and objects are written as tags too, the key of a list's items
    escape: Markers | None = None  # may stand around a string

    def opening_of(self, json_type: str) -> str:
        return self.typed_openings.get(json_type, self.opening)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.opening_of(JSON_TYPES[type(value)]).replace(KEY, key)
            + (value if isinstance(value, str) else dumps(value))
            + self.closing.replace(KEY, key)
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class CallFormat:
    first: str
    between: str | None  # None if an answer has one call at most
    last: str
    arguments: LiteralArguments | TagArguments = LiteralArguments()
    only_at_start: bool = False  # for a form that text may well quote

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any] | str]]) -> str:
        """Arguments that are a string are written as they are."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            head = self.first if not index else self.between or f"{self.last}\n{self.first}"
            written.append(head.replace(INDEX, str(index)).replace(ID, f"{index:09d}").replace(NAME, name))
            written.append(arguments if isinstance(arguments, str) else self.arguments.write(arguments))
        return "".join(written) + self.last.replace(ID, f"{len(calls):09d}")


@dataclass(frozen=True)
class OutputFormat:
    calls: CallFormat
    reasoning: Markers | None = None
    text: Markers = NO_MARKERS
    before_calls: str = ""  # ends a text that calls follow
    closes_every_turn: bool = False  # reasoning.close also ends the user's turn, so it says nothing of a prompt
    # These are read if the model writes them of its own accord, and a grammar does not offer them.
    other_calls: tuple[CallFormat, ...] = ()
    framing: tuple[str, ...] = ()  # stands between the parts of an answer, and means nothing

    def texts(self, with_calls: bool) -> list[str]:
        """All that the model may write, of this format."""
        texts = [*(self.reasoning or ()), *self.text, *self.framing]
        for calls in (self.calls, *self.other_calls) if with_calls else ():
            inner = calls.arguments
            texts += [calls.first, calls.between or "", calls.last, self.before_calls]
            texts += [inner.opening, inner.closing] if isinstance(inner, TagArguments) else [inner.quote]
        return texts


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
