"""Arguments that are not written as JSON: the parser reads all that the grammar allows as something that fits."""

import time
from functools import cache

import jsonschema
import pytest

from phalanx_router.chat.known_formats import CALL_FORMATS
from phalanx_router.chat.types import FunctionTool
from phalanx_router.errors import InvalidRequestError
from tests.support.chats import ChatModel

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
FORMATS = ["qwen3_coder", "gemma4", "lfm2"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda calls: ChatModel(tmp_path_factory.mktemp("model"), calls=calls))


def required(model, parameters):
    return model.plan([FunctionTool("f", parameters=parameters)], tool_choice="required")


def tagged(written):
    return CALL_FORMATS["qwen3_coder"].write([("f", {"v": written})])


@pytest.mark.parametrize(
    ("schema", "values", "refused"),
    [
        ({"anyOf": [STRING, {**INTEGER, "minimum": 50}]}, {"7": "7", "70": 70, "7.5": "7.5"}, []),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, {"[1]": [1], "a[": "a["}, ['["a"]', ' ["a"]']),
        ({"enum": ["a", "1", 2]}, {"a": "a", "1": "1", "2": 2}, ['"a"']),
        ({"enum": ["true", False]}, {"true": "true", "false": False}, []),
        ({"allOf": [INTEGER, {"minimum": 3}]}, {"3": 3}, ["2", "a"]),
        ({"$ref": "#/$defs/either/anyOf/0"}, {"3": 3}, ["null"]),  # as zod refers to a part
        ({"not": STRING}, {"true": True, "[1]": [1]}, ["a"]),
        ({"minimum": 50}, {"7": "7", "70": 70}, []),
        ({"type": "number"}, {"1e999": float("inf")}, []),
        ({}, {"[NaN]": "[NaN]", "[a": "[a", "7": 7}, []),
    ],
)
def test_a_value_without_quotes_is_read_as_one_that_fits(model_of, schema, values, refused):
    model = model_of("qwen3_coder")
    parameters = {"properties": {"v": schema}, "$defs": {"either": {"anyOf": [INTEGER, {"type": "null"}]}}}
    plan = required(model, parameters)
    for written, value in values.items():
        assert not model.refused(plan, tagged(written))
        assert repr(model.parse(plan, tagged(written))[2]) == repr([("f", {"v": value})])
    assert all(model.refused(plan, tagged(written)) for written in refused)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": dict.fromkeys(keys := ["a:b", "a=b", "[a]", "a, b", "it's", "-i"], INTEGER), "required": keys},
        {"properties": {"a": {"enum": [1]}, "b": {"enum": [2]}}, "dependentRequired": {"a": ["b"]}, "required": ["a"]},
        {"properties": {"a": {"oneOf": [{**INTEGER, "minimum": 1}, {**INTEGER, "maximum": 8}]}}, "required": ["a"]},
        {"properties": {"a": {"anyOf": [{**STRING, "minLength": 2, "maxLength": 1}, INTEGER]}}, "required": ["a"]},
        {"properties": {"a": {"properties": {"b": False}, "required": ["b"], "type": "object"}}},
        {"properties": {"a": INTEGER}, "unevaluatedProperties": False},
    ],
)
def test_random_calls_fit_their_schema(model_of, name, parameters):
    model = model_of(name)
    plan = model.plan([FunctionTool("f", parameters=parameters, strict=True)], parallel_tool_calls=False)
    start = CALL_FORMATS[name].first.replace("${name}", "f")
    for seed in range(2):
        [(_, arguments)] = model.parse(plan, model.walk(plan, seed, start))[2]
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("name", FORMATS)
def test_keywords_that_are_null_or_from_draft_3_are_taken(model_of, name):
    inner = {"type": "object", "properties": None, "required": None}
    model = model_of(name)
    plan = required(model, {"properties": {"a": {**INTEGER, "required": True}, "b": inner}, "required": False})
    assert not model.refused(plan, CALL_FORMATS[name].write([("f", {"a": 1, "b": {}})]))
    assert model.refused(plan, CALL_FORMATS[name].write([("f", {"b": {}})]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_beside_a_strict_one_may_have_any_usual_key(model_of, name):
    model, calls = model_of(name), [("g", {"-i": True, "$top": 1, "größe": 2})]
    plan = model.plan([FunctionTool("f", strict=True), FunctionTool("g")])
    assert not model.refused(plan, text := CALL_FORMATS[name].write(calls))
    assert model.parse(plan, text)[2] == calls


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"properties": {"a>b": STRING}}, "cannot write the name a>b"),
        ({"properties": {" a": STRING}}, "cannot write the name"),
        ({"properties": {"a": False}, "required": ["a"]}, "#/properties/a .* no value fits it"),
        ({"properties": {"a": STRING}, "minProperties": 1}, "#/minProperties"),
        ({"anyOf": [{"properties": {"a": STRING}}, {"properties": {"a": INTEGER}}]}, "its type differs"),
    ],
)
def test_what_tags_cannot_enforce_is_refused(model_of, parameters, message):
    with pytest.raises(InvalidRequestError, match=f"has the tool f, whose .*{message}"):
        required(model_of("qwen3_coder"), parameters)


def test_a_schema_that_holds_itself_many_times_has_a_small_grammar(model_of):
    model, tree = model_of("gemma4"), {"type": "object", "properties": {key: {"$ref": "#"} for key in "abcdefghijkl"}}
    plan, value = required(model, tree), {}
    for _ in range(9):
        value = {"a": value}
    assert len(plan.grammar.text) < 5000 and not model.refused(plan, CALL_FORMATS["gemma4"].write([("f", value)]))


@pytest.mark.parametrize(
    "more",
    [
        {"anyOf": [{"$ref": "#"}] * 300},
        {"anyOf": [{"properties": {"v": {"enum": ["42", *map(str, range(1000, 1100))]}}}] * 300},
        {"required": {}},
        {"contains": {}},
    ],
)
def test_no_schema_breaks_or_slows_the_parser(model_of, more):
    model = model_of("qwen3_coder")
    plan = model.plan([FunctionTool("f", parameters={"properties": {"v": STRING}, **more})])
    started = time.process_time()
    assert model.parse(plan, tagged("42") * 20)[2] == [("f", {"v": "42"})] * 20
    assert time.process_time() - started < 2
