"""What the parser makes of answers. ChatModel.parse also checks that it does not matter how they are cut."""

import json
import random
from functools import cache
from typing import get_args

import pytest

from phalanx.internal.settings.models import ReasoningParser, ToolCallParser
from phalanx_router.chat.known_formats import CALL_FORMATS, REASONING_FORMATS
from phalanx_router.chat.parser import AnswerParser
from phalanx_router.chat.patterns import atoms
from phalanx_router.chat.types import ArgumentsDelta, FunctionTool
from phalanx_router.engine.types import OneOf
from tests.support.chats import ChatModel, summary

TYPED = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"$ref": "#/$defs/Level"},
        "flags": {"type": ["array", "null"]},
        "loop": {"$ref": "#/$defs/Loop"},
    },
    "$defs": {"Level": {"enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}},
}
TOOLS = [FunctionTool("add", parameters=TYPED), FunctionTool("now")]
ADD, NOW = '{"name": "add", "arguments": {"a": "}\\"{"}}', '{"name": "now", "arguments": {}}'
ADDED, NOWED = ("add", {"a": '}"{'}), ("now", {})
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    special = ["<|im_start|>", "[TOOL_CALLS]", "[ARGS]", "<turn>", *HARMONY]
    return cache(lambda calls=None: ChatModel(tmp_path_factory.mktemp("model"), calls=calls, special=special))


@pytest.mark.parametrize(
    ("text", "said", "calls"),
    [
        (f"Sure.\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{NOW}</tool_call>\n", "Sure.", [ADDED, NOWED]),
        (f"<tool_call>{ADD}", "", [ADDED]),
        (f"<tool_call>{ADD[:-1]}</tool_call>", "", [ADDED]),
        (f"<tool_call>{ADD}\n{NOW}</tool_call>", "", [ADDED, NOWED]),
        (f"<tool_call>{NOW}</tool_call> Done. ", " Done. ", [NOWED]),
        (
            '<tool_call>{"name":"add","arguments":{"a":"</tool_call>\n"}}</tool_call>',
            "",
            [("add", {"a": "</tool_call>\n"})],
        ),
        ('<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", [("add", {"a": 1})]),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("add", {"a": 1})]),
        ('<tool_call>{"name": "now"}</tool_call>', "", [NOWED]),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud83e\\udd17 \\d"}}', "", [("add", {"a": "🤗 \\d"})]),
        ('<tool_call>{"name": "add", "arguments": {"a": 2*3}}</tool_call>', "", [("add", '{"a": 2*3}')]),
        (" " + ADD.replace("arguments", "parameters"), "", [ADDED]),
        (f"<|python_tag|>{ADD}; {NOW}", "", [ADDED, NOWED]),
        (f"[TOOL_CALLS] [{ADD}, {NOW}]", "", [ADDED, NOWED]),
        ('Ok[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]add[CALL_ID]a1[ARGS]{"a": 2}', "Ok", [NOWED, ("add", {"a": 2})]),
        (
            "[add(a='it's', b=(1, None,), c={'d': True}), now()]",
            "",
            [("add", {"a": "it's", "b": [1, None], "c": {"d": True}}), NOWED],
        ),
    ],
)
def test_calls_in_the_models_own_format_and_in_the_common_ones(model_of, text, said, calls):
    model = model_of()
    assert model.parse(model.plan(TOOLS), text) == ("", said, calls)
    assert model.parse(model.plan(TOOLS, parallel_tool_calls=False), text) == ("", said, calls[:1])


@pytest.mark.parametrize(
    "text",
    [
        "a < b, <tool and [TOOL \n",
        f"Like this: {NOW} or [now()]",
        '{"answer": 42}',
        "[now] or never",
        '<tool_call>{"name": "unknown"}</tool_call>',
        '<tool_call>{"name": "now", "argu',
        "<tool_call>" + "[" * 2000,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_text(model_of, text):
    assert model_of().parse(model_of().plan(TOOLS), text) == ("", text, [])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_each_named_format_reads_enforces_and_streams_what_it_writes(model_of, name):
    model, arguments = model_of(name), {"count": 7, "flags": [True, {"k": "v"}], "text": ' 7 "<é>"\n' + "word " * 9}
    calls = [("add", arguments), NOWED][: 1 + bool(CALL_FORMATS[name].between)]
    text = CALL_FORMATS[name].write(calls)
    schema = {"properties": {key: TYPED["properties"][key] for key in arguments}}
    tools = [FunctionTool("add", parameters=schema, strict=True), FunctionTool("now")]
    for plan in (model.plan(TOOLS), model.plan(tools), model.plan(tools, tool_choice="required")):
        assert model.parse(plan, text) == ("", "", calls)
        events = model.events(plan, model.tokenizer.guard.encode(text))
        assert sum(isinstance(event, ArgumentsDelta) for each in events for event in each) > 45
        if plan.grammar:
            assert not model.refused(plan, text)
            assert model.refused(plan, CALL_FORMATS[name].write([("add", {"count": "seven"})]))


def test_glm47_is_glm45_without_line_breaks(model_of):
    model, text = model_of("glm45"), "<tool_call>add<arg_key>count</arg_key><arg_value>7</arg_value></tool_call>"
    tools = [FunctionTool("add", parameters={"properties": {"count": {"type": "integer"}}})]
    assert model.parse(model.plan(tools), text) == ("", "", [("add", {"count": 7})])


def test_the_flags_offer_the_named_formats():
    assert set(get_args(ToolCallParser)) == CALL_FORMATS.keys()
    assert set(get_args(ReasoningParser)) == {*REASONING_FORMATS, "none"}


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "42", "42"),
        ("text", "  indented\n", "  indented\n"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "a\n</parameter>\nb </function> c", "a\n</parameter>\nb </function> c"),
        ("count", "42", 42),
        ("count", "4.0", 4),
        ("count", "many", "many"),
        ("count", "1e999", "1e999"),
        ("maybe", "None", None),
        ("maybe", "42", "42"),
        ("level", "1", "1"),
        ("flags", "[True, 'a']", [True, "a"]),
        ("flags", "null", None),
        ("loop", "5", 5),
        ("unlisted", '{"a": [1]}', {"a": [1]}),
        ("unlisted", "[draft] A title", "[draft] A title"),
        ("unlisted", "007", "007"),
    ],
)
def test_values_in_tags_take_their_types_from_the_schema(model_of, key, written, value):
    model = model_of("qwen3_coder")
    text = f"<tool_call>\n<function=add>\n<parameter={key}>\n{written}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = model.parse(model.plan(TOOLS), text)[2]
    assert json.dumps(arguments) == json.dumps({key: value})


@pytest.mark.parametrize(
    "text",
    [
        "<function=add>\n<parameter=text>\nhi\n</parameter>\n</function>",
        "<tool_call><function=add><parameter=text>hi</parameter></tool_call>",
        "<tool_call>\n<function=add>\n<parameter=text>\nhi\n</function>\n</tool_call>",
        "<tool_call>\n<function=add>\n<parameter=text>\nhi",
    ],
)
def test_a_call_may_lack_tags(model_of, text):
    model = model_of("qwen3_coder")
    assert model.parse(model.plan(TOOLS), text) == ("", "", [("add", {"text": "hi"})])


@pytest.mark.parametrize("written", ["[1, 2", '[1], {"k": "v"}'])
def test_a_badly_written_list_does_not_end_the_call(model_of, written):
    model, text = model_of("qwen3_coder"), CALL_FORMATS["qwen3_coder"].write([("add", {"flags": written, "count": 1})])
    assert model.parse(model.plan(TOOLS), text) == ("", "", [("add", f'{{"flags": {written}, "count": 1}}')])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_damaged_answer_is_read_the_same_however_it_is_cut(model_of, name):
    model, rng = model_of(name), random.Random(name)
    calls = CALL_FORMATS[name].write([("add", {"text": "a 'b'", "flags": [1, {"k": "v"}], "maybe": "[x"}), NOWED])
    whole, plan = atoms(f"<think>Hm.</think>Ok. {calls}"), model.plan(TOOLS)
    for _ in range(15):
        parts, at = list(whole), rng.randrange(len(whole))
        damage = rng.choice([*whole, *"\"'\\<[{(", " " * 70, "\\ud83d", "9" * 450])
        parts[at : at + rng.choice([0, 1, len(whole)])] = [damage]
        _, _, read = model.parse(plan, "".join(parts), was_cut=rng.random() < 0.3)
        assert {called for called, _ in read} <= {"add", "now"}


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "lfm2"])
def test_a_call_that_is_cut_short_is_not_made_to_look_whole(model_of, name):
    model, arguments = model_of(name), {"text": "rm -r a/b", "count": 12}
    text, plan = CALL_FORMATS[name].write([("add", arguments)]), model.plan(TOOLS)
    for length in range(text.index("text"), len(text)):
        _, said, [(_, given)] = model.parse(plan, text[:length], was_cut=True)
        assert not said and (given == arguments or isinstance(given, str)), text[:length]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>\na < b\n</think>\n\nSo <think> ", ("a < b", "So <think> ", [])),
        ("<think>cut short </thi", ("cut short </thi", "", [])),
        ("<think>a</think>\n\n    b\n    c", ("a", "    b\n    c", [])),
        ("<think>a</think> b", ("a", "b", [])),
        ("<think>a</think>\n<think>b</think>c", ("ab", "c", [])),
        ("</think>\n\nYes", ("", "Yes", [])),
        ("<thi", ("", "<thi", [])),
        (f"<think>Call it.\n<tool_call>\n{NOW}\n</tool_call>", ("Call it.", "", [NOWED])),
        (f"<think>Say {NOW}?</think>No.", (f"Say {NOW}?", "No.", [])),
    ],
)
def test_reasoning(model_of, text, expected):
    assert model_of().parse(model_of().plan(TOOLS), text) == expected


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.now <|constrain|>json",
        "<|channel|>analysis to=functions.now code",
        "<|channel|>commentary to=functions.now",
        " to=functions.now<|channel|>commentary json",
    ],
)
def test_harmony_as_the_model_writes_it(model_of, header):
    model, turn = model_of("openai"), "<|end|><|start|>assistant"
    text = f"<|channel|>analysis<|message|>Hm.{turn}<|channel|>commentary<|message|>Wait.{turn}{header}<|message|>{{}}"
    assert model.parse(model.plan(TOOLS), text) == ("Hm.", "Wait.", [NOWED])
    assert model.parse(model.plan(), "<|channel|>analysis<|message|>Hm.<|end|>", was_cut=True) == ("Hm.", "", [])


def test_a_text_with_a_grammar_keeps_what_looks_like_a_marker(model_of):
    model = model_of("openai")
    parser = AnswerParser(model.plan(grammar=OneOf(["a<|end|>b"])).rules)
    assert summary(parser.push("<|channel|>final<|message|>a<|end|>b", last=True)) == ("", "a<|end|>b", [])


def test_a_call_that_is_dropped_does_not_make_the_first_look_cut(model_of):
    parser = AnswerParser(model_of().plan(TOOLS, parallel_tool_calls=False).rules)
    assert summary(parser.push(f"<tool_call>{NOW}</tool_call><tool_call>{ADD[:-5]}", last=True))[2] == [NOWED]
    assert parser.has_whole_calls


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("<think>Q: a\n\nb</think>\n\nYes\n\nQ: c", ["Q:", "\n\n"], ("Q: a\n\nb", "Yes", [])),
        ("\nYes", ["\n"], ("", "", [])),
        ("<think>a<turn></think>Yes<turn>No", ["<turn>"], ("a", "Yes", [])),
        ("Yes<turn>No\n<turn>Maybe", ["\n<turn>"], ("", "YesNo", [])),
        (f"<tool_call>{NOW}</tool_call><tool_call>{ADD}", ["</tool_call>"], ("", "", [NOWED])),
    ],
)
def test_stops_begin_after_the_reasoning_and_see_special_tokens(model_of, text, stops, expected):
    model = model_of()
    events = model.events(model.plan(TOOLS), model.tokenizer.guard.encode(text), stops=stops)
    assert summary(event for each in events for event in each) == expected
