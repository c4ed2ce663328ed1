"""The fixed texts of an output format, with holes for what varies, and how to find them in text that is still coming.

A hole is written ${name} (a tool's), ${key} (a parameter's), ${id}, ${index} or ${any}.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from phalanx_router.chat.types import MAX_TOOL_NAME_CHARACTERS

NAME, KEY, ID, INDEX, ANY = "${name}", "${key}", "${id}", "${index}", "${any}"
HOLE = re.compile(r"\$\{(?:name|key|id|index|any)\}")
TAG = re.compile(r"<[^<>\n$]+>|\[/?[A-Z][A-Z_ ]*\]")
MAX_SPACE = 64  # between two atoms. Everything in a pattern is bounded, and so is the text that it can hold back.

_ATOM = re.compile(rf'{HOLE.pattern}|{TAG.pattern}|"\w+"|```|\w+|\s+|.')


def atoms(text: str) -> list[str]:
    """Holes, tags, words, runs of white space and single signs. A format is never cut inside one."""
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    return "".join(_while_equal(map(atoms, texts)))


def common_end(*texts: str) -> str:
    return "".join(reversed(_while_equal(atoms(text)[::-1] for text in texts)))


def _while_equal(rows: Iterable[list[str]]) -> list[str]:
    shared = []
    for column in zip(*rows, strict=False):
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return shared


class Pattern:
    """Unless it is exact, white space inside it is free, and that at its ends may be missing."""

    def __init__(self, text: str, exact: bool) -> None:
        self.text = text
        body = text.strip() or text
        self.is_anchored = bool(HOLE.match(body))  # it has no sign to search for
        self.first_characters = {text[:1], body[:1]}
        before, _, after = text.partition(body)
        ending = map(re.escape, after) if body[-1].isalnum() else _optional(after)  # it shows where a word ends
        steps = [*_optional(before), *_steps(atoms(body), exact), *ending]
        self.whole = re.compile("".join(steps))
        may_grow = HOLE.fullmatch(atoms(body)[-1]) or (steps[-1].endswith("+") and len(steps[-1]) > 2)
        self.unfinished = re.compile("".join(rf"(?:{step}|\Z)" for step in (steps if may_grow else steps[:-1])) + r"\Z")


@lru_cache(maxsize=4096)
def pattern(text: str, exact: bool = False) -> Pattern:
    return Pattern(text, exact)


def _optional(space: str) -> list[str]:
    return [f"{re.escape(character)}?+" for character in space]


def _steps(parts: list[str], exact: bool) -> list[str]:
    """Regexes to match in turn. Text that ends inside a step matches that step."""
    steps: list[str] = []
    for before, atom in zip(["", *parts], parts, strict=False):
        is_joined = {before[-1:], atom[:1]} & {'"', ".", ""} or HOLE.match(before) or HOLE.match(atom)
        if atom.isspace() and not exact:
            # After a hole it may be all that ends a word.
            steps.append(rf"\s{{{int(bool(HOLE.match(before)) and atom != ' ')},{MAX_SPACE}}}+")
            continue
        if not exact and not before.isspace() and (not is_joined or {before, atom} & {*"{}[],:"}) and before:
            steps.append(rf"\s{{0,{MAX_SPACE}}}+")
        if HOLE.match(atom):
            group = "" if any(f"<{atom[2:-1]}>" in step for step in steps) else f"P<{atom[2:-1]}>"
            steps.append(f"(?{group or ':'}{_hole(atom, before)})")
        else:
            steps += map(re.escape, atom)
    return steps


def _hole(hole: str, before: str) -> str:
    length = f"{{1,{MAX_TOOL_NAME_CHARACTERS}}}"
    if hole == ANY:
        return r"[^\n]{0,32}?"
    if hole == INDEX:
        return r"\d{1,6}"
    if before == '"':
        return rf'[^"\n]{length}'
    return rf"[^<>/\n][^<>\n]{length.replace('1', '0', 1)}?" if hole == KEY else rf'[^\s<>\[\](){{}}"]{length}'
