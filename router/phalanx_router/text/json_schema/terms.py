"""Regular expressions with intersection and complement: tests a text against one, and writes one as Lark terminals."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from pydantic_core import SchemaValidator, core_schema

# Repetitions are counted in 32 bits. No answer is this long, so a higher limit can be lowered to it.
MAX_COUNT = 1 << 24

_ESCAPED_IN_JSON = [*map(chr, range(0x20)), '"', "\\", "\x7f"]


@dataclass(frozen=True, eq=False)
class Term:
    kind: Literal["text", "class", "sequence", "either", "both", "not", "repeat"]
    matches_empty: bool
    parts: tuple["Term", ...] = ()
    source: str = ""  # a text, or a character class in the syntax of Rust's regex
    least: int = 0
    most: int | None = None


EMPTY = Term("text", True)
NOTHING = Term("class", False, source=r"[a&&b]")
ANY_CHARACTER = Term("class", False, source=r"[\s\S]")
ANYTHING = Term("repeat", True, (ANY_CHARACTER,))


def text(characters: str) -> Term:
    return Term("text", False, source=characters) if characters else EMPTY


def sequence(*terms: Term) -> Term:
    parts = tuple(term for term in terms if term is not EMPTY)
    if NOTHING in parts or len(parts) < 2:
        return NOTHING if NOTHING in parts else parts[0] if parts else EMPTY
    return Term("sequence", all(part.matches_empty for part in parts), parts)


def either(*terms: Term) -> Term:
    parts = tuple(dict.fromkeys(term for term in terms if term is not NOTHING))
    if len(parts) < 2:
        return parts[0] if parts else NOTHING
    return Term("either", any(part.matches_empty for part in parts), parts)


def both(*terms: Term) -> Term:
    parts = tuple(dict.fromkeys(term for term in terms if term is not ANYTHING))
    if NOTHING in parts or len(parts) < 2:
        return NOTHING if NOTHING in parts else parts[0] if parts else ANYTHING
    return Term("both", all(part.matches_empty for part in parts), parts)


def complement(term: Term) -> Term:
    if term in (NOTHING, ANYTHING):
        return ANYTHING if term is NOTHING else NOTHING
    return Term("not", not term.matches_empty, (term,))


def repeat(term: Term, least: int, most: int | None) -> Term:
    if least > MAX_COUNT or (most is not None and least > most):
        return NOTHING
    if (term, least, most) == (ANY_CHARACTER, 0, None):
        return ANYTHING
    limit = most and min(most, MAX_COUNT)
    return Term("repeat", not least or term.matches_empty, (term,), least=least, most=limit) if most != 0 else EMPTY


@lru_cache(1024)
def class_test(source: str) -> Callable[[str], bool]:
    """Uses the regex library that llguidance does, so the two agree on Unicode's tables."""
    return SchemaValidator(core_schema.str_schema(pattern=source)).isinstance_python


def matches(term: Term, subject: str, spend: Callable[[int], None]) -> bool:
    """Follows sets of positions, since `re` would take exponential time on some of users' patterns."""

    def ends(term: Term, starts: set[int]) -> set[int]:
        spend(1 + len(starts) // 4)
        if not starts:
            return starts
        if term.kind == "text":
            return {start + len(term.source) for start in starts if subject.startswith(term.source, start)}
        if term.kind == "class":
            test = class_test(term.source)
            return {start + 1 for start in starts if start < len(subject) and test(subject[start])}
        if term.kind == "sequence":
            for part in term.parts:
                starts = ends(part, starts)
            return starts
        if term.kind == "either":
            return set().union(*(ends(part, starts) for part in term.parts))
        found: set[int] = set()
        if term.kind == "repeat":
            least, count = 0 if term.matches_empty else term.least, 0
            while starts and (term.most is None or count <= term.most):
                found |= starts if count >= least else set()
                starts, count = ends(term.parts[0], starts) - found, count + 1
            return found
        for start in starts:
            spend(1 + len(subject) // 16)
            each = set.intersection(*(ends(part, {start}) for part in term.parts))
            found |= each if term.kind == "both" else set(range(start, len(subject) + 1)) - each
        return found

    return len(subject) in ends(term, {0})


def literal(characters: str) -> str:
    """As a string in Lark, and also in JSON."""
    return json.dumps(characters, ensure_ascii=False).replace("\x7f", "\\u007f")


class TermWriter:
    """In JSON each character gets a single spelling, which keeps intersection and complement exact."""

    def __init__(self, terminal: Callable[[str], str], is_json: bool) -> None:
        self._terminal, self._is_json = terminal, is_json
        self._written: dict[Term, str] = {}

    def write(self, term: Term) -> str:
        """A terminal's name, or a literal."""
        if term.kind == "text":
            return literal(literal(term.source)[1:-1] if self._is_json else term.source)
        if term not in self._written:
            self._written[term] = self._terminal(self._body(term))
        return self._written[term]

    def _body(self, term: Term) -> str:
        if term.kind == "class":
            return _json_class(term.source) if self._is_json else f"/{term.source}/"
        parts = [self.write(part) for part in term.parts]
        if term.kind == "repeat":
            return f"{parts[0]}{{{term.least},{term.most or ''}}}"
        if term.kind == "not":
            return f"{self.write(ANYTHING)} & ~{parts[0]}"
        return {"sequence": " ", "either": " | ", "both": " & "}[term.kind].join(parts)


@lru_cache(1024)
def _json_class(source: str) -> str:
    flags, _, members = source.partition("[")
    escapes = [literal(character)[2:-1] for character in _ESCAPED_IN_JSON if class_test(source)(character)]
    by_prefix: dict[str, str] = {}
    for escape in escapes:
        by_prefix[escape[:-1]] = by_prefix.get(escape[:-1], "") + escape[-1].replace("\\", "\\\\")
    plain = rf'/{flags}[[{members}&&[^"\\\x00-\x1F\x7F]]/'
    return plain + (r" | /\\(" + "|".join(f"{head}[{last}]" for head, last in by_prefix.items()) + ")/") * bool(escapes)
