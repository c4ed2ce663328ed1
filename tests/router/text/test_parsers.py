"""Tool calls and reasoning come out the same however the text is cut."""

import json
import random

import pytest

from phalanx_router.text.reasoning import ReasoningSplitter
from phalanx_router.text.tool_calls import ForcedCallParser, FreeCallParser

ADD, NOW = '{"name": "add", "arguments": {"a": "}\\"{"}}', '{"name": "now", "arguments": {}}'
ADDED, NOWED = ("add", {"a": '}"{'}), ("now", {})


def cuts(text):
    rng = random.Random(0)
    yield [text]
    yield [*text, ""]
    for _ in range(20):
        points = sorted(rng.choices(range(len(text) + 1), k=4))
        yield [text[start:end] for start, end in zip([0, *points], [*points, len(text)], strict=True)]


def pushed(parser, pieces):
    return [parser.push(piece, index == len(pieces) - 1) for index, piece in enumerate(pieces)]


def parsed(parser, pieces):
    results, calls = pushed(parser, pieces), []
    for name, arguments in (piece for _, found in results for piece in found):
        if name is None:
            calls[-1][1] += arguments
        else:
            calls.append([name, arguments])
    return "".join(content for content, _ in results), [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Sure.\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{NOW}</tool_call>\n", "Sure.", [ADDED, NOWED]),
        (f"<tool_call>{ADD}", "", [ADDED]),
        (f"<tool_call>{NOW}</tool_call> Done. ", " Done. ", [NOWED]),
        (
            '<tool_call>{"name": "add", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [("add", {"a": "</tool_call>"})],
        ),
        (" " + ADD.replace("arguments", "parameters"), "", [ADDED]),
        (f"<|python_tag|>{ADD}; {NOW}", "", [ADDED, NOWED]),
        (f"[TOOL_CALLS] [{ADD}, {NOW}]", "", [ADDED, NOWED]),
        ('Ok[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]add[CALL_ID]a1[ARGS]{"a": 2}', "Ok", [NOWED, ("add", {"a": 2})]),
    ],
)
def test_free_calls(text, content, calls):
    for pieces in cuts(text):
        assert parsed(FreeCallParser({"add", "now"}, several=True), pieces) == (content, calls)
        assert parsed(FreeCallParser({"add", "now"}, several=False), pieces) == (content, calls[:1])


@pytest.mark.parametrize(
    "text",
    [
        " a < b, <tool and [TOOL \n",
        f"Like this: {NOW}",
        '{"answer": 42}',
        '<tool_call>{"name": "unknown"}</tool_call>',
        '<tool_call>{"name": "now", "argu',
        '<tool_call>{"name": "now", "arguments": {"a": "\\ud83d"}}</tool_call>',
        "[TOOL_CALLS][1, null]",
        "[TOOL_CALLS]" + "[" * 2000,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_text(text):
    for pieces in cuts(text):
        assert parsed(FreeCallParser({"now"}, several=True), pieces) == (text, [])


def test_forced_calls():
    for pieces in cuts(f"[{ADD}, {NOW}]"):
        assert parsed(ForcedCallParser(), pieces) == ("", [ADDED, NOWED])


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\na < b\n</think>\n\nSo <think> ", ("a < b", "So <think> ")),
        ("<think>\n", "Hm.</think>Yes", ("Hm.", "Yes")),
        ("", "<think>cut short </thi", ("cut short </thi", "")),
        ("<think>\n\n</think>\n\n", " <thing>", ("", " <thing>")),
        ("", "<thi", ("", "<thi")),
    ],
)
def test_reasoning(prompt, text, expected):
    for pieces in cuts(text):
        assert tuple(map("".join, zip(*pushed(ReasoningSplitter(prompt), pieces), strict=True))) == expected
