"""Prepares a user's Lark or GBNF grammar to be nested in a larger one."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from phalanx.internal.grammars import GrammarError

# The converter runs in the router, and its time grows with the product of the two.
MAX_GBNF_CHARACTERS, MAX_GBNF_RULES = 1 << 16, 256

_GBNF_ROOT = re.compile(r"^[ \t]*root(?=[ \t]*::=)", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|.)")
_QUOTED = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?:#|//).*|/(?:\\.|[^/\\])*+/?|<[^<>\s]*+>?')
_NOT_HONOURED = re.compile(r"\b(temperature|stop)\s*+=")


def to_nested_lark(source: str) -> str:
    """It keeps to its place only if it compiles alone, which the trial process checks."""
    code = _QUOTED.sub(" ", source)
    if "::=" in code or _GBNF_ROOT.search(source):
        return _from_gbnf(source)
    if option := _NOT_HONOURED.search(code):
        instead = "suffix=" if option[1] == "stop" else "the request's temperature"
        raise GrammarError(f"cannot be enforced: the rule option {option[1]}= is not supported; use {instead}")
    return source


def ignores_text(source: str) -> bool:
    return "%ignore" in _QUOTED.sub(" ", source)


def _from_gbnf(source: str) -> str:
    if len(source) > MAX_GBNF_CHARACTERS or source.count("::=") > MAX_GBNF_RULES:
        raise GrammarError(f"may have {MAX_GBNF_CHARACTERS} characters and {MAX_GBNF_RULES} rules in GBNF; use Lark")
    # GBNF has no lexer. The converter makes each rule but the root one regex if it can, and split into greedy
    # lexemes `[a-z]+ "s"` could never end. So the root is moved to a rule of its own.
    source, num_roots = _GBNF_ROOT.subn("the-root-rule", _GBNF_ESCAPE.sub(_unescaped, source))
    try:
        return gbnf_to_lark(source + "\nroot ::= the-root-rule\n" * bool(num_roots))
    except Exception as error:  # it raises Exception itself
        raise GrammarError(f"is not valid GBNF: {str(error)[:200]}") from None


def _unescaped(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros that Lark needs."""
    if not (digits := escape[1] or escape[2]) or 0xD800 <= (point := int(digits, 16)) <= 0xDFFF:
        return escape[0]
    return chr(point) if point > 0x7F else f"\\x{point:02x}"
