"""The parts of the Responses API that need no server: custom tools' inputs and grammars, and the store."""

import json
import re
import time

import pytest

from phalanx.internal.grammars import GrammarError
from phalanx_router.api.common.hosted_tools import IGNORED_TOOLS_HEADER, report_ignored_tools
from phalanx_router.api.responses.custom_tools import InputDecoder
from phalanx_router.api.responses.errors import NotStoredError
from phalanx_router.api.responses.lark_regex import lark_to_regex
from phalanx_router.api.responses.store import ResponseStore, StoredResponse

TEXT = 'a "b"\\n\n\t/ é 🤗 \x01\\'


def decoded(pieces, is_whole=True):
    decoder = InputDecoder()
    return "".join(map(decoder.push, pieces)), decoder.finish(is_whole)


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_custom_input_streams_wherever_its_arguments_are_cut(ensure_ascii):
    arguments = json.dumps({"input": TEXT, "more": "x"}, ensure_ascii=ensure_ascii)
    assert decoded(arguments) == (TEXT, "")
    for cut in range(len(arguments)):
        assert decoded([arguments[:cut], arguments[cut:]]) == (TEXT, "")
        text, rest = decoded([arguments[:cut]], is_whole=False)
        assert TEXT.startswith(text) and not rest


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "x"}', "x"),
        ('{"why": 1, "input": "x"}', "x"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("{}", ""),
        ("ls -l", "ls -l"),
        (r'{"input": "\d \ud83d x \u12 y"}', r"\d \ud83d x \u12 y"),
    ],
)
def test_a_custom_input_that_the_model_wrote_badly_gets_through(arguments, text):
    assert "".join(decoded(arguments)) == text


@pytest.mark.parametrize(
    ("lark", "good", "bad"),
    [
        ('start: "a.b" | "c" "d"+', ["a.b", "cdd"], ["axb", "c", "a.bd"]),
        ('?start: x ["," x] // two\nx: "a".."c" -> low\n\n  | /[0-9]\\//', ["b", "a,1/"], ["d", "a,", "a,b,c"]),
        ('start: "ab"i~2..3 ("#" | "//")? "x"{,1}', ["ABab//", "ababab#x"], ["ab", "ababxx"]),
        ("start: (LINE LF)* INT\nLINE: /.+/\n%import common.LF\n%import common (INT, WS)", ["a\nb\n1"], ["\n1", "a"]),
        ('start: "a" |', ["a", ""], ["b"]),
    ],
)
def test_a_lark_grammar_as_a_regex(lark, good, bad):
    assert [text for text in good + bad if re.fullmatch(lark_to_regex(lark), text)] == good


DOUBLING = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(99)) + 'r99: "a"'
DEEP = "start: " + "(" * 5000 + '"a"' + ")" * 5000


@pytest.mark.parametrize(
    ("lark", "problem"),
    [
        ('start: x\nx: "(" x ")" | "a"', "the rule x is recursive"),
        ('start: "a"\n%ignore " "', 'the line `%ignore " "` is not supported'),
        ("start: A\n%import common.A", "the line `%import common.A`"),
        ("start: A\n%import common (INT, A)", "the line `%import common"),
        ('start: A & B\nA: "a"\nB: "b"', "`&` is not supported there"),
        ("start: b", "`b` is not defined"),
        ('start: ("a"', "the rule start has an unclosed bracket"),
        ('start: "a', 'an unclosed "'),
        (r'start: "\q"', "the rule start has an escape"),
        ("", "`start` is not defined"),
        ("| a", "the line"),
        ("?", "the line"),
        ('start: "a"~', "counts"),
        ('start: "a"{}', "counts"),
        ("start: /a/x", "`/a/x` is not supported"),
        (DOUBLING, "more than 16384 characters as a regex"),
        (DEEP, "nested too deeply"),
        (" " * 20_000, "more than 16384 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_lark_grammar_that_no_regex_is_made_of(lark, problem):
    with pytest.raises(GrammarError, match=problem):
        lark_to_regex(lark)


@pytest.mark.parametrize("mark", '"/')
def test_unclosed_strings_take_linear_time(mark):
    began = time.process_time()
    with pytest.raises(GrammarError, match="unclosed"):
        lark_to_regex("start: " + mark + f"\\{mark}" * 8000)
    assert time.process_time() - began < 0.5


def stored(name, previous=None, size=1000):
    return StoredResponse(name, previous, b"x" * size, {}, {})


def test_the_store_forgets_a_chain_from_its_end_and_the_least_used_first():
    store = ResponseStore(3 * stored("").num_bytes)
    store.add(stored("a"), [])
    store.add(stored("old"), [])
    store.add(stored("b", "a"), store.chain("a", ""))
    store.add(stored("c"), [])
    assert [each.id for each in store.chain("b", "")] == ["a", "b"]
    store.add(stored("d"), [])
    store.add(stored("e"), [])
    assert store.get("a", "") and store.num_bytes == 3 * stored("").num_bytes
    for name in ("old", "c", "b"):
        with pytest.raises(NotStoredError):
            store.get(name, "")


def test_a_chain_forgotten_during_a_request_comes_back_unless_it_was_deleted():
    store = ResponseStore(2 * stored("").num_bytes)
    store.add(stored("a"), [])
    earlier = store.chain("a", "")
    assert store.add(stored("x"), []) and store.add(stored("y"), []) and store.add(stored("b", "a"), earlier)
    assert not store.add(stored("c", "b"), store.chain("b", ""))
    assert len(store.chain("b", "")) == 2
    store.delete("a", "")
    store.add(stored("d", "a"), earlier)
    with pytest.raises(NotStoredError, match="'a'"):
        store.chain("d", "")


def test_ignored_tools_cannot_break_a_header_or_a_log_line(caplog):
    caplog.set_level("INFO")
    assert report_ignored_tools("1", []) == {}
    assert report_ignored_tools("1", ["a", "b\r\nc: é", "a"]) == {IGNORED_TOOLS_HEADER: "a,b%0D%0Ac%3A%20%C3%A9"}
    assert [record.ignored_tools for record in caplog.records] == ["a,b%0D%0Ac%3A%20%C3%A9"]
    many = report_ignored_tools("1", (f"{n}{'é' * 999}" for n in range(500)))[IGNORED_TOOLS_HEADER]
    assert len(many) < 1100 and many.endswith(",...")
