"""Schemas against the jsonschema package: random walks must be valid, and valid values must be allowed."""

import datetime
import enum
import ipaddress
import itertools
import json
import pathlib
import random
import re
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from phalanx.internal.grammars import GrammarError
from phalanx_router.engine.types import JsonSchema
from phalanx_router.errors import InvalidRequestError
from tests.support.grammar_walks import Language

STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
SAFE = 2**53 - 1
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def language(schema):
    return Language.of(JsonSchema(schema))


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Colour(enum.Enum):
    RED, GREEN = "r", "g"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    lives: float


class Number(BaseModel):
    op: Literal["number"]


class Negative(BaseModel):
    op: Literal["negative"]
    of: "Annotated[Negative | Number, Field(discriminator='op')]"


class Point(NamedTuple):
    x: int
    label: str = ""


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pathlib.Path, "/tmp/a"),
        (bytes, "abc"),
        (pydantic.SecretStr, "abc"),
        (pydantic.UUID4, "12345678-1234-4234-8234-123456789abc"),
        (uuid.UUID, "12345678-1234-1234-1234-123456789ABC"),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2023-12-31T23:59:59.5+01:00"),
        (datetime.time, "08:00:00Z"),
        (ipaddress.IPv6Address, "fe80::1"),
        (ipaddress.IPv4Interface, "10.0.0.1/8"),
        (pydantic.IPvAnyAddress, "10.0.0.1"),
        (Annotated[Cat | Dog, Field(discriminator="kind")] | None, {"kind": "pup", "lives": 1.5}),
        (Negative, {"op": "negative", "of": {"op": "negative", "of": {"op": "number"}}}),
        (Point, [1]),
        (tuple[int, str], [1, "a"]),
        (Annotated[set[Literal["a", "b", "c"]], Field(min_length=2)], ["c", "a"]),
        (dict[Colour, bool], {"g": True}),
        (dict[uuid.UUID, bool], {"12345678-1234-1234-1234-123456789abc": True}),
        (dict[Annotated[str, Field(min_length=2, max_length=3)], int], {"ab": 1}),
        (Annotated[int, Field(ge=-(2**63), lt=2**64)], 2**64 - 1),
        (Annotated[int, Field(gt=0, multiple_of=7)], 14),
        (Annotated[float, Field(gt=1e-9, le=0.25)], 0.2),
        (Literal[2**53 + 1, "a", None], 2**53 + 1),
        (Any, {"a": [None, 1.5, {"b": "é\n"}]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_pydantic_accepts_what_its_schema_allows(annotation, value):
    model = pydantic.create_model("Model", v=(annotation, ...))
    allowed = language(model.model_json_schema())
    assert as_json({"v": value}) in allowed
    for text in allowed.samples(8):
        model.model_validate_json(text)


# Each with values that fit and values that do not. jsonschema says which are which.
SCHEMAS = {
    "zod's integer": ({**INTEGER, "minimum": -SAFE, "maximum": SAFE}, [SAFE, -SAFE, SAFE + 1, 0.5]),
    "zod's float64": ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1e308}, [-2.5, "1"]),
    "zod's record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": BOOLEAN},
        [{"": True}, {"a": 1}],
    ),
    "zod's never": ({"type": "object", "properties": {"a": {"not": {}}}}, [{"b": 1}, {"a": 1}]),
    "zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["", None]),
    "zod's own format": ({**STRING, "format": "starts_with", "pattern": r"^a\/.*"}, ["a/b", "b"]),
    "zod's time": ({**STRING, "format": "time", "pattern": r"^\d\d:\d\d$"}, ["08:30", "08:30Z"]),
    "zod's reuse": (closed(a=closed(x=INTEGER), b={"$ref": "#/properties/a"}), [{"a": {"x": 1}, "b": {"x": 2}}, {}]),
    "zod's intersection": (
        {"allOf": [{"properties": {"a": STRING}}, {"properties": {"b": INTEGER}}], "unevaluatedProperties": False},
        [{"a": "", "b": 1}, {"c": 1}],
    ),
    "draft 7's tuple": (
        {**DRAFT_7, "type": "array", "items": [STRING, INTEGER], "additionalItems": BOOLEAN, "maxItems": 3},
        [[], ["", 1, True], ["", 1, 1], ["", 1, True, True]],
    ),
    "draft 4's bounds": (
        {"$schema": "http://json-schema.org/draft-04/schema#", **INTEGER, "minimum": 1, "exclusiveMinimum": True},
        [2, 1],
    ),
    "the root again": (
        closed(kids={"type": "array", "items": {"$ref": "#"}}),
        [{"kids": [{"kids": []}]}, {"kids": [1]}],
    ),
    "an escaped reference": ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": INTEGER}}, [1, ""]),
    "ids and anchors": (
        {
            **closed(a={"$ref": "T"}, b={"$ref": "#b"}),
            "$defs": {"a": {"$id": "T", **INTEGER}, "b": {"$anchor": "b", **BOOLEAN}},
        },
        [{"a": 1, "b": True}, {"a": True, "b": 1}],
    ),
    "a pattern on a listed name": (
        {**closed(v={**INTEGER, "multipleOf": 5}), "patternProperties": {"^v$": {"minimum": 7}}},
        [{"v": 10}, {"v": 5}, {"v": 11}],
    ),
    "overlapping patterns": (
        {"type": "object", "patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}},
        [{"ab": 5}, {"a": 1}, {"ab": 1}],
    ),
    "a listed name that is not allowed": (
        {"type": "object", "properties": {"a": {}, "bb": {}}, "propertyNames": {"maxLength": 1}},
        [{"a": 1, "c": 1}, {"bb": 1}],
    ),
    "counted properties": (
        {**closed(a=BOOLEAN, b=BOOLEAN, c=BOOLEAN), "required": [], "minProperties": 2, "maxProperties": 2},
        [{"a": True, "c": True}, {"b": True}, {"a": True, "b": True, "c": True}],
    ),
    "one or the other": (
        {**closed(a=INTEGER, b=INTEGER), "required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}],
    ),
    "a condition": (
        {
            **closed(a=BOOLEAN, b={}),
            "if": {"properties": {"a": {"const": True}}},
            "then": {"properties": {"b": STRING}},
        },
        [{"a": True, "b": ""}, {"a": False, "b": 1}, {"a": True, "b": 1}],
    ),
    "dependencies": (
        {**DRAFT_7, "type": "object", "dependencies": {"a": ["b"]}},
        [{"a": 1, "b": 1}, {"b": 1}, {"a": 1}],
    ),
    "all but some": ({"not": {"enum": ["a", 3, None]}}, ["ab", 2, 3.5, False, "a", 3, None]),
    "an impossible option": (
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": closed(a={"$ref": "#/$defs/a"})}},
        [{}, {"a": {}}],
    ),
    "compound constants": ({"enum": [{"a": [1]}, {"a": 2}, []], "required": ["a"]}, [{"a": [1]}, [], {"a": 1}]),
    "Lark in names": (closed(**{'"} | /.*/\n': {"const": "\\ T_0 r_0"}}), [{'"} | /.*/\n': "\\ T_0 r_0"}, {}]),
}


@pytest.mark.parametrize(("schema", "values"), SCHEMAS.values(), ids=SCHEMAS)
def test_a_schema_means_what_jsonschema_says(schema, values):
    validator, allowed = jsonschema.validators.validator_for(schema)(schema), language(schema)
    verdicts = list(map(validator.is_valid, values))
    assert [as_json(value) in allowed for value in values] == verdicts and set(verdicts) == {True, False}
    for text in allowed.samples(8):
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "fitting", "other"),
    [
        ({**STRING, "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "object", "properties": {"a": {**INTEGER, "required": True}}}, {"a": 1}, {}),
        ({"type": "object", "properties": None, "required": None}, {"a": 1}, 1),
        ({**STRING, "format": "date"}, "2000-02-29", "1900-02-29"),
        ({**STRING, "format": "duration"}, "P1DT2H", "P"),
        ({**STRING, "format": "email", "maxLength": 254}, "a.b+c@example.com", "a..b@example.com"),
        ({**STRING, "format": "uri"}, "https://me@example.com:80/a%20b?c=d#e", "/a"),
        ({**STRING, "format": "uri-reference"}, "../a?b", "a b"),
        ({**STRING, "format": "hostname"}, "a-b.example", "-a.example"),
        ({**STRING, "format": "base64"}, "YQ==", "YQ="),
        ({**STRING, "format": "json-pointer"}, "/a~1b", "/~2"),
        ({**STRING, "pattern": r"^[\w-.]+[^]\p{Lu}\ud83d\ude00$"}, "a-.\nÉ😀", "é\nÉ😀"),
        ({"type": "number", "exclusiveMaximum": 1}, 0.99, 1.0),
    ],
)
def test_what_jsonschema_cannot_judge(schema, fitting, other):
    allowed = language(schema)
    assert (as_json(fitting) in allowed, as_json(other) in allowed) == (True, False)


@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [
        (r"^(?!\.)(?!.*\.\.)[a.]*a@a$", "a.@"),  # the shape of zod's email
        (r"^(?!^[-+.]*$)[+-]?(?:\d{0,1}|(?=[\d.]{1,3}0*$)\d{0,2}\.\d{0,2}0*$)", "-.10"),  # and of pydantic's Decimal
        (r"^(?=.*a)(?=.*\d).{3,}$", "ab1"),
        (r"^((?!ab).)*$", "ab"),
        (r"^$|^a(b(?=a))?|b$", "ab"),
        (r'^(?!")[^\\]\W?$', 'a"\\\x01'),
        (r"(?i)^a[^b]{2}(?-i:a)", "aAB"),
    ],
)
def test_a_pattern_matches_as_in_python(pattern, alphabet):
    texts = ["".join(each) for length in range(6) for each in itertools.product(alphabet, repeat=length)]
    expected = [text for text in texts if re.search(pattern, text)]
    free, listed = language({**STRING, "pattern": pattern}), language({"enum": texts, "pattern": pattern})
    for allowed in (free, listed):
        assert [text for text in texts if as_json(text) in allowed] == expected


def test_numbers_are_allowed_exactly_between_their_bounds():
    sizes = [0, 0.09, 0.1, 0.25, 1, 1.05, 9, 10, 99.99, 100, 101, 2**63]
    numbers, rng = [*sizes, *(-size for size in sizes)], random.Random(0)
    for _ in range(60):
        low, high = sorted(rng.sample(numbers, 2))
        schema = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        validator, allowed = jsonschema.Draft202012Validator(schema), language(schema)
        assert [n for n in numbers if f"{Decimal(repr(n)):f}" in allowed] == list(filter(validator.is_valid, numbers))


VALUES = [None, True, 0, 1, -1, 2.5, "", "a", "ab", '"\n', [], [1], {"a": 1}, {}]
PATTERNS = ["^a", "b$", "^[ab]*$", "^(?!a)"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    options = [
        lambda: {"type": rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 2)},
        lambda: {"enum": rng.sample(VALUES, 4)},
        lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum"]): rng.choice([0, 1, 2.5])},
        lambda: {rng.choice(["minLength", "maxLength", "minItems", "maxItems"]): rng.randrange(3)},
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {"required": [rng.choice(["a", "ab"])]},
    ]
    singles = ["items", "not", "propertyNames", "additionalProperties", "unevaluatedProperties"]
    nested = [
        lambda: {"properties": {rng.choice(["a", "ab"]): inner()}},
        lambda: {"patternProperties": {rng.choice(PATTERNS): inner()}},
        lambda: {rng.choice(singles): inner()},
        lambda: {rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): [inner(), inner()]},
        lambda: {"if": inner(), rng.choice(["then", "else"]): inner()},
    ]
    return {key: value for make in rng.sample(options + nested * 2 * bool(depth), 2) for key, value in make().items()}


def test_random_schemas_allow_only_valid_values():
    rng, num_compiled = random.Random(0), 0
    for schema in (random_schema(rng, 2) for _ in range(200)):
        try:
            allowed = language(schema)
        except (InvalidRequestError, GrammarError):
            continue
        num_compiled += 1
        validator = jsonschema.Draft202012Validator(schema)
        for value in [*(each for each in VALUES if as_json(each) in allowed), *map(json.loads, allowed.samples(2))]:
            assert validator.is_valid(value), (schema, value)
        if not re.search('"(not|if|oneOf|unevaluatedProperties)"', json.dumps(schema)):
            assert all(as_json(value) in allowed for value in VALUES if validator.is_valid(value)), schema
    assert num_compiled > 150


@pytest.mark.parametrize(
    ("part", "place", "problem"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, "/uniqueItems", "from an enum"),
        ({"contains": STRING}, "/contains", "not supported"),
        ({"pattern": "(?<!a)b"}, "/pattern", "look-behind"),
        ({"pattern": r"(a)\1"}, "/pattern", "back-reference"),
        ({"pattern": r"\bword"}, "/pattern", r"escape \\b"),
        ({"pattern": "(a(?=b))+"}, "/pattern", "repeated"),
        ({"pattern": r"\p{Mystery}"}, "/pattern", "unknown set"),
        ({"patternProperties": {"[a": {}}}, "/patternProperties", "unclosed"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "/oneOf/0", "overlaps"),
        ({"$ref": "other.json#/a"}, "/$ref", "nothing is fetched"),
        ({"$ref": "#/properties/a~1b"}, "", "circular"),
        ({"type": "str"}, "/type", "no type str"),
        ({"minLength": -1}, "/minLength", "whole number"),
        ({"maximum": float("nan")}, "/maximum", "a number"),
        ({"const": float("inf")}, "", "not valid JSON"),
        ({"items": "string"}, "/items", "must be an object"),
        (closed(c={**INTEGER, "minimum": 1, "maximum": 4, "multipleOf": 5}), "/properties/c", "no value fits"),
        ({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}, "", "ways"),
        ({"enum": ["a" * 200 + "!"], "pattern": "^(a+)+$"}, "", "no value fits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_place(part, place, problem):
    where = re.escape(f"#/properties/a~1b{place}")
    with pytest.raises(InvalidRequestError, match=f"`grammar` at {where} cannot be enforced: .*{problem}"):
        language(closed(**{"a/b": part}))


def test_any_value_for_any_keyword_is_compiled_or_refused():
    keywords = "$id $ref type enum const format pattern required properties patternProperties items prefixItems not if"
    keywords += " then oneOf dependencies dependentRequired discriminator propertyNames multipleOf maxItems minimum"
    odd = [True, -1, 10**400, 1e308, "//[", "#/a/0", [], [[]], [None], {"a": None}, {"a": [1]}, {"propertyName": 1}]
    outcomes = set()
    for keyword, value in itertools.product(keywords.split(), odd):
        for schema in ({"oneOf": [{}], "then": {}, keyword: value}, {"not": {keyword: value}}):
            try:
                outcomes.add(type(language(schema)))
            except (InvalidRequestError, GrammarError) as error:
                outcomes.add(type(error))
    assert outcomes >= {Language, InvalidRequestError}
