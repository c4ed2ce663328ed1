"""Writes a Lark grammar without recursion as one regex, which, unlike a grammar, can constrain a JSON string."""

import json
import re
from collections import deque

from phalanx.internal.grammars import GrammarError
from phalanx_router.errors import quoted

MAX_REGEX_CHARACTERS = 1 << 14
_MAX_LARK_CHARACTERS = 1 << 14

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?P<skip>[ \t\r]+ | (?://|\#).* | ->[ \t]*\w+)
    | {_STRING}\.\.{_STRING} | {_STRING}i? | /(?:[^/\\\n]|\\.)+/[a-z]*
    | ~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)? | \{{\d*,?\d*\}} | %?[\w.]+ | (?s:.)""",
    re.VERBOSE,
)
_UNSIGNED_FLOAT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "FLOAT": _UNSIGNED_FLOAT,
    "NUMBER": f"{_UNSIGNED_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_UNSIGNED_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\])*"',
}


def lark_to_regex(source: str) -> str:
    if len(source) > _MAX_LARK_CHARACTERS:
        raise GrammarError(f"it has more than {_MAX_LARK_CHARACTERS} characters")
    try:
        return _Translator(source).named("start")
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None


def as_schema_pattern(regex: str) -> str:
    """In a JSON schema's dialect, `.` would not match the carriage returns of a patch to a Windows file."""
    if re.search(r"\(\?[a-z]{0,4}s", regex):
        return regex
    return re.sub(r"\\.|\[(?:\\.|[^]\\])*]?|\.", lambda part: r"[^\n]" if part[0] == "." else part[0], regex)


class _Translator:
    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._regexes: dict[str, str] = {}
        self._begun: set[str] = set()
        lines: list[list[str]] = [[]]
        for token in (match[0] for match in _TOKEN.finditer(source) if not match["skip"]):
            if token in ('"', "/"):  # at once, since looking for the end of each would take quadratic time
                raise GrammarError(f"it has an unclosed {token}")
            if token == "\n":
                lines += [[]] if lines[-1] else []
                continue
            if token == "|" and not lines[-1] and len(lines) > 1:  # it continues the last definition
                lines.pop()
            lines[-1].append(token)
        for line in filter(None, lines):
            self._define(line[1:] if line[0] in "?!" else line)

    def _define(self, line: list[str]) -> None:
        match line:
            case ["%import", path] if (name := path.removeprefix("common.")) in _COMMON:
                self._regexes[name] = _COMMON[name]
            case ["%import", "common", "(", *names, ")"] if _COMMON.keys() >= {*names[::2]}:
                self._regexes |= {name: _COMMON[name] for name in names[::2]}
            case [name, ":", *body] if name.isidentifier() and name not in self._bodies:
                self._bodies[name] = body
            case _:
                raise GrammarError(f"the line `{quoted(' '.join(line))}` is not supported")

    def named(self, name: str) -> str:
        if name in self._regexes:
            return self._regexes[name]
        if name not in self._bodies:
            raise GrammarError(f"`{quoted(name)}` is {'not defined' if name.isidentifier() else 'not supported there'}")
        if name in self._begun:
            raise GrammarError(f"the rule {quoted(name)} is recursive; repeat with * or + instead")
        self._begun.add(name)
        try:
            self._regexes[name] = self._group(deque([*self._bodies[name], "\n"]), "\n")
        except ValueError as error:
            raise GrammarError(f"the rule {quoted(name)} has {error}") from None
        return self._regexes[name]

    def _group(self, tokens: deque[str], closing: str) -> str:
        regex = ""
        while (token := tokens.popleft()) != closing:
            if token == "\n":
                raise ValueError("an unclosed bracket")
            regex += token if token == "|" else self._atom(token, tokens) + _repetition(tokens)
            if len(regex) > MAX_REGEX_CHARACTERS:
                raise ValueError(f"more than {MAX_REGEX_CHARACTERS} characters as a regex")
        return regex

    def _atom(self, token: str, tokens: deque[str]) -> str:
        if token == "(":
            return f"(?:{self._group(tokens, ')')})"
        if token == "[":
            return f"(?:(?:{self._group(tokens, ']')})?)"
        if ends := re.fullmatch(rf"({_STRING})\.\.({_STRING})", token):
            return f"[{_literal(ends[1])}-{_literal(ends[2])}]"
        if token[0] == '"':
            return f"(?{'i' if token[-1] == 'i' else ''}:{_literal(token.removesuffix('i'))})"
        if regex := re.fullmatch(r"/(.+)/([is]*)", token):
            return as_schema_pattern(f"(?{regex[2]}:{regex[1]})")
        return f"(?:{self.named(token)})"


def _repetition(tokens: deque[str]) -> str:
    if tokens[0] in ("?", "*", "+"):
        return tokens.popleft()
    if tokens[0][0] in "~{":
        counts = re.sub(r"[~{} ]", "", tokens.popleft()).replace("..", ",")
        if not counts:
            raise ValueError("a repetition without counts")
        return f"{{{'0' if counts[0] == ',' else ''}{counts}}}"
    return ""


def _literal(string: str) -> str:
    """Only the escapes that Python's, Rust's and JavaScript's regexes share."""
    try:
        text = re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", json.loads(string, strict=False))
    except ValueError:
        raise ValueError(f"an escape that JSON does not, in {quoted(string)}") from None
    return text.replace("\n", r"\n").replace("\r", r"\r").replace("\t", r"\t")
