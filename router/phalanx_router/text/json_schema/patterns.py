"""Reads a schema's `pattern`: JavaScript's regular expressions, and the additions that Python's and Rust's have.

Anchors and look-aheads become conditions on the rest of the text, which intersection and complement can express.
"""

import re
from dataclasses import dataclass
from typing import Literal

import pydantic_core

from phalanx_router.text.json_schema import terms
from phalanx_router.text.json_schema.terms import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, Term

MAX_PATTERN_CHARACTERS = 16384

_MOST_UNROLLED = 16
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,18})(?:(,)([0-9]{1,18})?)?\})\??")
_GROUP = re.compile(r"\((?:\?(?:([=!])|P?<[\w$]+>|([isum]*)(?:-([isum]+))?([:)]))|(?!\?))")
_ANCHOR = re.compile(r"(\^|\\A)|\$|\\[zZ]")
_CODE = re.compile(r"\\(?:[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_PAIR = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_NAMED_SET = re.compile(r"\\[pP](?:\{[\w=^ -]+\}|[A-Z])|\\[sS]")
_POSIX_SET = re.compile(r"\[:\^?[a-z]+:\]")
_SETS = {"d": "0-9", "D": "[^0-9]", "w": "0-9A-Za-z_", "W": "[^0-9A-Za-z_]"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_SOMETHING = terms.repeat(ANY_CHARACTER, 1, None)


class PatternError(Exception):
    pass


@dataclass(frozen=True)
class _Conditional:
    """A piece that holds an anchor or a look-ahead, so that what it matches depends on the text around it."""

    kind: Literal["start", "end", "ahead", "not ahead", "sequence", "either", "repeat"]
    parts: tuple["Term | _Conditional", ...] = ()
    least: int = 0
    most: int | None = None


_Piece = Term | _Conditional
_Rest = tuple[Term, Term]  # what the rest of the text must match: if nothing came before it, and if something did


def parse_pattern(pattern: str) -> Term:
    """The texts in which the pattern is found."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise PatternError(f"a pattern may have {MAX_PATTERN_CHARACTERS} characters")
    first, later = _Lowering().before(_Parser(pattern).whole(), (ANYTHING, ANYTHING))
    return terms.sequence(ANYTHING, later) if first is later else terms.either(first, terms.sequence(_SOMETHING, later))


class _Lowering:
    def __init__(self) -> None:
        self._pieces_left = MAX_PATTERN_CHARACTERS  # unrolling nested repetitions multiplies them

    def before(self, piece: _Piece, rest: _Rest) -> _Rest:
        self._pieces_left -= 1
        if self._pieces_left < 0:
            raise PatternError("it repeats too many anchors or look-aheads")
        first, later = rest
        if isinstance(piece, Term):
            joined = terms.sequence(piece, later)
            if first is later or not piece.matches_empty:
                return joined, joined
            return terms.either(first, terms.sequence(terms.both(piece, _SOMETHING), later)), joined
        if piece.kind == "start":
            return first, NOTHING
        if piece.kind == "end":
            return EMPTY if first.matches_empty else NOTHING, EMPTY if later.matches_empty else NOTHING
        if piece.kind == "sequence":
            for part in reversed(piece.parts):
                rest = self.before(part, rest)
            return rest
        if piece.kind == "repeat":
            return self._before_repeat(piece, rest)
        if piece.kind == "either":
            combine, rests = terms.either, [self.before(part, rest) for part in piece.parts]
        else:
            seen = self.before(piece.parts[0], (ANYTHING, ANYTHING))
            if piece.kind == "not ahead":
                seen = (
                    (opposite := terms.complement(seen[0])),
                    opposite if seen[0] is seen[1] else terms.complement(seen[1]),
                )
            combine, rests = terms.both, [rest, seen]
        firsts, laters = zip(*rests, strict=True)
        combined = combine(*firsts)
        return combined, combined if firsts == laters else combine(*laters)

    def _before_repeat(self, piece: _Conditional, rest: _Rest) -> _Rest:
        [body] = piece.parts
        if piece.most is not None and piece.most <= _MOST_UNROLLED:
            whole = rest
            for count in reversed(range(piece.most)):
                whole = self.before(body, whole)
                if count >= piece.least:
                    whole = terms.either(rest[0], whole[0]), terms.either(rest[1], whole[1])
            return whole
        match body, rest:  # ((?!word).)*$ is the usual way to say "without this word"
            case (
                _Conditional("sequence", (_Conditional("not ahead", (Term() as word,)), Term("class") as each)),
                (first, later),
            ) if first is later is EMPTY and not word.matches_empty:
                without = terms.complement(terms.sequence(ANYTHING, word, ANYTHING))
                found = terms.both(terms.repeat(each, piece.least, piece.most), without)
                return found, found
        raise PatternError(f"an anchor or a look-ahead may be repeated {_MOST_UNROLLED} times at most")


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0
        self._flags: set[str] = set()

    def whole(self) -> _Piece:
        piece = self._alternatives()
        if self._peek():
            raise PatternError("it closes a group that was not opened")
        return piece

    def _peek(self, count: int = 1) -> str:
        return self._pattern[self._position : self._position + count]

    def _skip(self, characters: str) -> bool:
        is_there = self._pattern.startswith(characters, self._position)
        self._position += len(characters) * is_there
        return is_there

    def _take(self, expected: re.Pattern[str]) -> re.Match[str] | None:
        if found := expected.match(self._pattern, self._position):
            self._position = found.end()
        return found

    def _alternatives(self) -> _Piece:
        parts = [self._sequence()]
        while self._skip("|"):
            parts.append(self._sequence())
        plain = [part for part in parts if isinstance(part, Term)]
        if len(plain) == len(parts):
            return terms.either(*plain)
        return _Conditional("either", tuple(parts)) if len(parts) > 1 else parts[0]

    def _sequence(self) -> _Piece:
        parts: list[_Piece] = []
        run: list[Term] = []
        while self._peek() not in ("", "|", ")"):
            piece = self._repeated(self._atom())
            if isinstance(piece, _Conditional):
                parts, run = [*parts, *([terms.sequence(*run)] if run else []), piece], []
            elif run and run[-1].kind == piece.kind == "text":
                run[-1] = terms.text(run[-1].source + piece.source)
            else:
                run.append(piece)
        parts += [terms.sequence(*run)] if run or not parts else []
        return _Conditional("sequence", tuple(parts)) if len(parts) > 1 else parts[0]

    def _repeated(self, piece: _Piece) -> _Piece:
        if not (found := self._take(_QUANTIFIER)):
            return piece
        sign, low, comma, high = found.groups()
        least = int(low) if low else int(sign == "+")
        most = int(high) if high else 1 if sign == "?" else None if sign or comma else least
        if most is not None and most < least:
            raise PatternError(f"the counts in {found[0]} are out of order")
        if isinstance(piece, Term):
            return terms.repeat(piece, least, most)
        return _Conditional("repeat", (piece,), least, most)

    def _atom(self) -> _Piece:
        if anchor := self._take(_ANCHOR):
            return _Conditional("start" if anchor[1] else "end")
        if self._peek() == "(":
            return self._group()
        if self._skip("["):
            return self._class()
        if self._skip("."):
            return ANY_CHARACTER if "s" in self._flags else self._set(r"[^\n\r\x{2028}\x{2029}]")
        if self._take(_QUANTIFIER):
            raise PatternError("a quantifier has nothing to repeat")
        member = self._member()
        if isinstance(member, str):
            return self._set(f"[{member}]")
        if "i" in self._flags or 0xD800 <= member <= 0xDFFF:
            return self._set(f"[{_range(member, member)}]")
        return terms.text(chr(member))

    def _group(self) -> _Piece:
        if not (opening := self._take(_GROUP)):
            is_behind = self._peek(4) in ("(?<=", "(?<!")
            raise PatternError(f"{'look-behind' if is_behind else 'the group ' + self._peek(3)} is not supported")
        look, set_flags, cleared_flags, ending = opening.groups()
        outer, self._flags = self._flags, (self._flags | set(set_flags or "")) - set(cleared_flags or "")
        if ending == ")":
            return EMPTY
        inner, self._flags = self._alternatives(), outer
        if not self._skip(")"):
            raise PatternError("it has an unclosed group")
        return _Conditional("ahead" if look == "=" else "not ahead", (inner,)) if look else inner

    def _class(self) -> Term:
        is_negated = self._skip("^")
        members = []
        while not self._skip("]"):
            if self._peek(3) == "&&[":
                raise PatternError("intersecting character classes is not supported")
            low = self._class_member()
            if isinstance(low, int) and self._peek(2) != "-]" and self._skip("-"):
                high = self._class_member()
                if isinstance(high, int) and high < low:
                    raise PatternError("a range of characters is out of order")
                members.append(_range(low, high) if isinstance(high, int) else rf"{_range(low, low)}\-{high}")
            else:
                members.append(_range(low, low) if isinstance(low, int) else low)
        if not members:
            return ANY_CHARACTER if is_negated else NOTHING
        return self._set(f"[{'^' * is_negated}{''.join(members)}]")

    def _class_member(self) -> int | str:
        if not self._peek():
            raise PatternError("it has an unclosed character class")
        if posix := self._take(_POSIX_SET):
            return posix[0]
        return 8 if self._skip(r"\b") else self._member()

    def _member(self) -> int | str:
        """A code point, or a set of them as it is written inside brackets."""
        if pair := self._take(_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(_CODE):
            if (point := int(code[code.lastindex or 0], 16)) > 0x10FFFF:
                raise PatternError(f"{code[0]} is not a character")
            return point
        if named := self._take(_NAMED_SET):
            return named[0]
        is_escaped = self._skip("\\")
        self._skip(character := self._peek())
        if is_escaped and character in _SETS:
            return _SETS[character]
        if is_escaped and character in _CONTROLS:
            return ord(_CONTROLS[character])
        if not character or (is_escaped and character.isascii() and character.isalnum()):
            what = "a back-reference" if character.isdigit() or character == "k" else f"the escape \\{character}"
            raise PatternError(f"{what} is not supported")
        return ord(character)

    def _set(self, source: str) -> Term:
        source = "(?i)" * ("i" in self._flags) + source
        try:
            terms.class_test(source)
        except pydantic_core.SchemaError:
            raise PatternError("it names an unknown set of characters") from None
        return Term("class", False, source=source)


def _range(low: int, high: int) -> str:
    """Without surrogates, which UTF-8 cannot hold."""
    spans = [(first, last) for first, last in ((low, min(high, 0xD7FF)), (max(low, 0xE000), high)) if first <= last]
    written = ["-".join(rf"\x{{{point:X}}}" for point in dict.fromkeys(span)) for span in spans]
    return "".join(written) or NOTHING.source
