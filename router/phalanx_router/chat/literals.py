"""Rewrites a JSON, Python or Gemma literal as JSON, while it arrives.

Only its spelling is changed. What is wrong in it stays wrong, so that the caller can tell the model.
"""

import json
import re

from phalanx_router.chat.cursor import Cursor, Reading, Sink
from phalanx_router.chat.formats import dumps
from phalanx_router.chat.patterns import pattern

WORDS = {"True": "true", "False": "false", "None": "null"}

_PIECE = 256
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:=,{}()<"'\n]*""")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|['\"\\/bfnrt])")
_ESCAPE_LENGTHS = {"u": 6, "x": 4, "U": 10}
_AFTER_VALUE = [pattern(sign) for sign in ",:)]}"]


def escaped(text: str) -> str:
    return dumps(text)[1:-1]


def read_literal(cursor: Cursor, opened: str, raw_quote: str, sink: Sink) -> Reading[bool]:
    """Read on from the bracket `opened`, "{" or "[". Returns whether that was closed."""
    brackets, comma, is_key = [opened], "", opened == "{"
    sink(opened)
    raw = [pattern(raw_quote, exact=True)] if raw_quote else []
    while brackets:
        yield from cursor.collect()
        is_raw = yield from cursor.match(raw)
        sign = "" if is_raw else cursor.unread[:1]
        if not is_raw and sign in ("", "<"):  # the model has gone on to a closing tag
            cursor.drop_cut(raw)
            return False
        if sign and sign in ")]}":
            closer = "}" if brackets.pop() == "{" else "]"
            sink(cursor.take(1).replace(")", closer))
            comma, is_key = "", False
            continue
        if sign == ",":  # it waits for what follows, since Python allows one at the end
            sink(comma)
            comma, is_key = cursor.take(1) + " ", brackets[-1] == "{"
            continue
        sink(comma)
        if is_raw:
            sink('"')
            closed = yield from cursor.until(raw, lambda text: sink(escaped(text)))
            sink('"' if closed else "")
        elif sign in "\"'":
            yield from _read_string(cursor, cursor.take(1), sink)
        elif sign in "([{":
            brackets.append("{" if cursor.take(1) == "{" else "[")
            sink(brackets[-1])
        elif sign in ":=":
            cursor.take(1)
            sink(": ")
        elif word := (yield from cursor.collect(_BARE_KEY if is_key else _WORD)):
            sink(dumps(word.strip()) if is_key else WORDS.get(word, word))
        else:
            sink(cursor.take(1))
        comma, is_key = "", sign == "{"
    return True


def _read_string(cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
    sink('"')
    while True:
        yield from cursor.pass_on(_UNESCAPED[quote], lambda text: sink(escaped(text)))
        if not cursor.unread:
            return
        if cursor.unread[0] == "\\":
            sink((yield from _read_escape(cursor)))
            continue
        cursor.take(1)
        # Templates that write 'it's' have taught their models to.
        if quote == '"' or (yield from cursor.peek(_AFTER_VALUE, after_space=True)) or not cursor.unread:
            sink('"')
            return
        sink(quote)


def _read_escape(cursor: Cursor) -> Reading[str]:
    kind = (yield from cursor.ahead(2))[1:]
    if not (match := _ESCAPE.match((yield from cursor.ahead(_ESCAPE_LENGTHS.get(kind, 2))))):
        return escaped(cursor.take(1))  # as in Python, the backslash of "\d" stands for itself
    escape = cursor.take(match.end())
    return json.dumps(chr(int(escape[2:], 16)))[1:-1] if kind in "xU" else "'" if kind == "'" else escape


def parse_literal(text: str) -> str | None:
    """The JSON for a whole list or object, if the text is one."""
    cursor, pieces = Cursor(()), list[str]()
    if (text := text.strip())[:1] not in ("{", "["):
        return None
    reading = read_literal(cursor, text[0], "", pieces.append)
    for start in range(1, len(text) + 1, _PIECE):  # a cursor copies its unread text at every step
        cursor.unread += text[start : start + _PIECE]
        cursor.has_ended = start + _PIECE > len(text)
        next(reading, None)
    try:
        json.loads(written := "".join(pieces), parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    return None if cursor.unread else written
