"""Spells an output format's texts in a grammar, so that llguidance's lexer can tell them from the text around them.

The lexer takes the longest match and never goes back, and some tokens it knows only by their ids.
"""

import re
from collections.abc import Mapping, Sequence

from llguidance import regex_to_lark

from phalanx_router.chat.patterns import HOLE, ID, INDEX, KEY
from phalanx_router.text.grammars import LarkBuilder, literal

ANY_TEXT = "/(?s:.*)/"
SPACE = "/[ \\n]{1,4}/"

_IN_KEY = r"a-zA-Z0-9_$@.\-\x{C0}-\x{167F}\x{3001}-\x{D7FF}"  # no format gives these a meaning, and none is a space
_HOLES = {ID: "/[a-zA-Z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/", KEY: rf"/[{_IN_KEY}][{_IN_KEY} \/]{{0,63}}/"}
_JSON_LEXEME = re.compile(r'(?:\{|, )"[^"]*": |"[^"]*"|\$\{\w+\}|\w+|.', re.DOTALL)


class Lexemes:
    def __init__(self, builder: LarkBuilder, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the format's tokens that are not text to llguidance."""
        self.builder, self._token_ids = builder, token_ids
        names = "|".join(map(re.escape, sorted(token_ids, key=len, reverse=True))) or "(?!)"
        self._tokens = re.compile(f"({names})")

    def spell(self, text: str, fill: Mapping[str, str] = {}, after: str = "") -> str:
        """Symbols for a pattern, with `fill` in its holes. The terminal `after` comes first, joined to its start."""
        symbols = []
        for index, piece in enumerate(self._tokens.split(text)):  # texts, with a token between each two
            if index % 2:
                symbols.append(f"<[{self._token_ids[piece]}]>")
                continue
            parts = filter(None, re.split(f"({HOLE.pattern})", piece))
            spelled = [literal(fill[part]) if part in fill else _HOLES.get(part) or literal(part) for part in parts]
            if joined := " ".join(filter(None, ["" if index else after, *spelled])):
                symbols.append(self.builder.terminal(joined))
        return " ".join(symbols)

    def spell_after_space(self, text: str, fill: Mapping[str, str] = {}) -> str:
        """No lexeme may be empty, so before a token the space is optional, and before text it is a part of that."""
        if self._tokens.match(text):
            return f"{self.builder.terminal(SPACE)}? {self.spell(text, fill)}"
        return self.spell(text, fill, after=f"{SPACE}?")

    def spell_beside_json(self, text: str, fill: Mapping[str, str]) -> str:
        """For a text that begins as JSON does. A longer lexeme would hide JSON's own."""
        return " ".join(self.spell(piece, fill) for piece in _JSON_LEXEME.findall(text))

    def without(self, markers: Sequence[str], terminal: str = ANY_TEXT, starts: Sequence[str] = ()) -> str:
        """A terminal for the texts that contain none of the markers, and begin with none of `starts`."""
        parts = [terminal]
        if markers:
            parts.append(f"~/(?s:.*){_any_of(markers)}(?s:.*)/")
        if starts:
            parts.append(rf"~/\s*{_any_of(starts)}(?s:.*)/")
        return self.builder.terminal(" & ".join(parts))


def _any_of(texts: Sequence[str]) -> str:
    return f"(?:{'|'.join(regex_to_lark(re.escape(text)) for text in texts)})"
