"""Grammars on a random model, which gives nothing valid unless it is forced to."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import pytest

from phalanx import PhalanxError
from phalanx.v1 import generation_pb2 as pb
from tests.support.checkpoints import EOS
from tests.support.servers import Server, answer_of

SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "name": {"type": "string", "maxLength": 5}},
    "required": ["size", "name"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 77}},
}
CHOICES = ["yes", "yes, sir", 'é "/\\\n\x7f', "<s>"]
REGEX = r"\d{2}/[a-cé]{1,4}"


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=60)


@pytest.mark.parametrize("seed", range(5))
def test_every_kind_over_grpc(tiny_server, seed):
    def text(**grammar):
        reply = tiny_server.client.generate("hi", temperature=1, seed=seed, **grammar)
        assert reply.summary.finish_reason == pb.FINISH_REASON_EOS_TOKEN
        return reply.text

    jsonschema.validate(json.loads(text(json_schema=SCHEMA)), SCHEMA)
    assert re.fullmatch(REGEX, text(regex=REGEX))
    assert text(choices=CHOICES) in CHOICES
    closers = {token.id: 8 for token in tiny_server.client.tokenize('"}')}
    assert isinstance(json.loads(text(json_object=True, logit_bias=closers)), dict)


@pytest.mark.parametrize("choice", CHOICES)
def test_a_choice_is_taken_literally(tiny_server, choice):
    assert tiny_server.client.generate("hi", choices=[choice]).text == choice


def test_a_regex_may_spell_a_control_token(tiny_server):
    assert re.fullmatch(r"\d{12}<\|start\|>", tiny_server.client.generate("hi", regex=r"[0-9]{12}<\|start\|>").text)


def test_a_pattern_on_a_listed_property_leaves_no_dead_end(tiny_server):
    schema = {**SCHEMA, "patternProperties": {"^size$": {"multipleOf": 5}}}
    for seed in range(5):
        text = tiny_server.client.generate("hi", json_schema=schema, temperature=2, seed=seed).text
        jsonschema.validate(json.loads(text), schema)


def test_both_http_dialects(tiny_server):
    def tgi(**grammar):
        return post(tiny_server, "/generate", inputs="hi", parameters={"grammar": grammar}).json()["generated_text"]

    def openai(**fields):
        return post(tiny_server, "/v1/completions", prompt="hi", temperature=0, max_tokens=99, **fields).json()[
            "choices"
        ][0]["text"]

    expected = tiny_server.client.generate("hi", json_schema=SCHEMA).text
    assert tgi(type="json", value=SCHEMA) == tgi(type="json_schema", value={"schema": SCHEMA}) == expected
    assert openai(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}) == expected
    assert tgi(type="regex", value=REGEX) == openai(structured_outputs={"regex": REGEX})
    assert openai(guided_choice=CHOICES) in CHOICES


def test_forced_calls_follow_their_functions_schemas(tiny_server):
    tools = [{"type": "function", "function": f} for f in ({"name": "make", "parameters": SCHEMA}, {"name": "stop"})]
    request = {"messages": [{"role": "user", "content": "hi"}], "tools": tools, "n": 8, "seed": 0, "temperature": 2}
    for choice, names in (
        ("required", {"make", "stop"}),
        ({"type": "function", "function": {"name": "make"}}, {"make"}),
    ):
        reply = post(
            tiny_server, "/v1/chat/completions", **request, tool_choice=choice, parallel_tool_calls=False
        ).json()
        calls = [call["function"] for each in reply["choices"] for call in each["message"]["tool_calls"]]
        assert (len(calls), {call["name"] for call in calls}) == (8, names)
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), SCHEMA if call["name"] == "make" else {"const": {}})


def test_tgi_reports_logprobs_after_its_filters(tiny_server):
    parameters = {"top_k": 1, "top_n_tokens": 5, "details": True, "max_new_tokens": 1}
    details = post(tiny_server, "/generate", inputs="hi", parameters=parameters).json()["details"]
    assert [[token["logprob"] for token in top] for top in details["top_tokens"]] == [[0]]


def healthy_answer(server):
    return answer_of(server.client.generate("hi", regex="[a-z ]{300}", temperature=1, seed=1))


@pytest.fixture(scope="module")
def undisturbed(tiny_server):
    return healthy_answer(tiny_server)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({"json_schema": "{"}, "is not valid JSON"),
        ({"json_schema": {"type": "mystery"}}, "mystery"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "circular"),
        (
            {"json_schema": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}},
            "cannot be enforced",
        ),
        ({"json_schema": "[" * 1000}, "is not valid JSON"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "((a{1000}){1000}){1000}"}, "too (costly|many)"),
        ({"choices": []}, "at least one choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_grammars_are_refused_beside_a_healthy_stream(tiny_server, undisturbed, grammar, message):
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(healthy_answer, tiny_server)
        with pytest.raises(PhalanxError, match=f"INVALID_ARGUMENT: `grammar` .*{message}"):
            tiny_server.client.generate("hi", **grammar)
        assert beside.result() == undisturbed


def test_a_grammar_survives_preemption(tiny_llama, tiny_server):
    def answers(server):
        options = {"regex": "([a-m]{3}-[n-z]{3} ){20}", "temperature": 1}
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda seed: answer_of(server.client.generate("hi", seed=seed, **options)), range(6)))

    with Server("--model-id", tiny_llama, "--num-shard", 2, "--max-batch-total-tokens", 256) as cramped:
        assert answers(cramped) == answers(tiny_server)
        assert cramped.metric("phalanx_preemptions_total") > 0


@pytest.mark.parametrize(("grammar", "length"), [({}, 6), ({"regex": "x{1,9}"}, 6), ({"regex": "xx"}, 3)])
def test_no_end_token_comes_before_the_minimum_unless_the_grammar_is_done(tiny_server, grammar, length):
    reply = tiny_server.client.generate("hi", min_new_tokens=5, logit_bias={EOS: 100}, **grammar)
    assert (len(reply.tokens), reply.summary.finish_reason) == (length, pb.FINISH_REASON_EOS_TOKEN)
