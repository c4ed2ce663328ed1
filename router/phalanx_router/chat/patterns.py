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
        # Matches a text that ends before the last step, or in one that could take more.
        may_grow = HOLE.fullmatch(atoms(body)[-1]) or (steps[-1].endswith("+") and steps[-1] != re.escape("+"))
        open_steps = steps if may_grow else steps[:-1]
        self.unfinished = re.compile("".join(rf"(?:{step}|\Z)" for step in open_steps) + r"\Z")


@lru_cache(maxsize=4096)
def pattern(text: str, exact: bool = False) -> Pattern:
    return Pattern(text, exact)


def _optional(space: str) -> list[str]:
    return [f"{re.escape(character)}?+" for character in space]


def _steps(parts: list[str], exact: bool) -> list[str]:
    """Regexes to match in turn. Text that ends inside a step matches that step."""
    steps: list[str] = []
    for before, atom in zip(["", *parts], parts, strict=False):
        if atom.isspace() and not exact:
            least = 1 if HOLE.match(before) and atom != " " else 0  # a line break may be all that ends a name
            steps.append(rf"\s{{{least},{MAX_SPACE}}}+")
            continue
        if not exact and _may_have_space(before, atom):
            steps.append(rf"\s{{0,{MAX_SPACE}}}+")
        if HOLE.match(atom):
            group = f"(?P<{atom[2:-1]}>"
            is_repeated = any(step.startswith(group) for step in steps)
            steps.append(f"{'(?:' if is_repeated else group}{_hole(atom, before)})")
        else:
            steps += map(re.escape, atom)
    return steps


def _may_have_space(before: str, after: str) -> bool:
    """Between two atoms that the format writes with none. Not inside quotes or dotted names, nor beside a hole."""
    if not before or before.isspace():
        return False
    if {before, after} & {*"{}[],:"}:
        return True
    return not ({before[-1], after[0]} & {'"', "."} or HOLE.match(before) or HOLE.match(after))


def _hole(hole: str, before: str) -> str:
    most = MAX_TOOL_NAME_CHARACTERS
    if hole == ANY:
        return r"[^\n]{0,32}?"
    if hole == INDEX:
        return r"\d{1,6}"
    if before == '"':
        return rf'[^"\n]{{1,{most}}}'
    if hole == KEY:  # with a slash it would be a closing tag
        return rf"[^<>/\n][^<>\n]{{0,{most}}}?"
    return rf'[^\s<>\[\](){{}}"]{{1,{most}}}'
