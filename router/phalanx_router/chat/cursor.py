"""Reads text that arrives in pieces, for parsers written as generators: to yield is to wait for more.

Nothing is decided while more text could change it, so a parser's result does not depend on how the text is cut.
"""

import re
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from phalanx_router.chat.patterns import MAX_SPACE, Pattern

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Found(NamedTuple):
    pattern: Pattern
    text: str
    holes: dict[str, str]


class Cursor:
    def __init__(self, tool_names: Container[str]) -> None:
        self.unread = ""
        self.has_ended = False
        self.was_cut = False  # by the token limit, so nothing is known about what was to follow
        self._tool_names = tool_names
        self._record: list[str] | None = None

    def take(self, length: int) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        if self._record is not None:
            self._record.append(taken)
        return taken

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        self._record = []
        yield self._record
        self._record = None

    def ahead(self, length: int = 1) -> Reading[str]:
        """Shorter only at the end."""
        while len(self.unread) < length and not self.has_ended:
            yield
        return self.unread[:length]

    def pass_on(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Take the characters of one class, for as long as they come."""
        while True:
            if (match := run.match(self.unread)) and match.end():
                sink(self.take(match.end()))
            if self.unread or self.has_ended:
                return
            yield

    def collect(self, run: re.Pattern[str] = _SPACE) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_on(run, pieces.append)
        return "".join(pieces)

    def next_word_at(self) -> int:
        """Where the white space ends, or as much of it as is ever waited for."""
        ahead = self.unread[:MAX_SPACE]
        return len(ahead) - len(ahead.lstrip())

    def drop_cut(self, patterns: Sequence[Pattern]) -> bool:
        """Whether the text was cut before or inside one of these. If so, the start of it is dropped."""
        start = self.next_word_at()
        if is_cut := self.was_cut and any(each.unfinished.match(self.unread, start) for each in patterns):
            self.take(len(self.unread))
        return is_cut

    def peek(self, patterns: Sequence[Pattern], after_space: bool = False) -> Reading[Found | None]:
        """The longest match here, the first among equals. One that names an unknown tool does not count."""
        while patterns:
            text = self.unread
            start = self.next_word_at() if after_space else 0
            if self.has_ended or not any(each.unfinished.match(text, start) for each in patterns):
                matches = ((each, each.whole.match(text, start)) for each in patterns)
                found = (Found(each, text[: match.end()], match.groupdict()) for each, match in matches if match)
                known = (each for each in found if "name" not in each.holes or each.holes["name"] in self._tool_names)
                return max(known, key=lambda each: len(each.text), default=None)
            yield
        return None

    def match(self, patterns: Sequence[Pattern], after_space: bool = False) -> Reading[Found | None]:
        if found := (yield from self.peek(patterns, after_space)):
            self.take(len(found.text))
        return found

    def until(self, patterns: Sequence[Pattern], sink: Sink) -> Reading[Found | None]:
        """Pass on the text up to the next match, and take that. None is the end of the text."""
        patterns = [each for each in patterns if not each.is_anchored]
        signs = re.escape("".join(sorted({sign for each in patterns for sign in each.first_characters})))
        plain = re.compile(f"[^{signs}]*" if signs else "(?s).*")
        while True:
            yield from self.pass_on(plain, sink)
            if not self.unread:
                return None
            if found := (yield from self.match([each for each in patterns if self.unread[0] in each.first_characters])):
                return found
            sink(self.take(1))
