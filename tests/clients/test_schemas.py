"""Whatever is sampled under a JSON schema is valid, or was cut short by the token limit."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from jsonschema import Draft202012Validator as Validator

from tests.support.checkpoints import SMOLLM2

SAMPLES_PER_SCHEMA = 8


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "minLength": 1, "maxLength": 10}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
SCHEMAS = {
    "flat": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}, is_member=BOOLEAN),
    "nested": record(outer=record(inner=record(digit=DIGIT), word=WORD)),
    "optional keys": {**record(a=DIGIT, b=BOOLEAN, c=WORD), "required": ["b"]},
    "awkward keys": record(**{'say "hi"': BOOLEAN, "größe\\": DIGIT, "": NULL}),
    "any object": {"type": "object"},
    "map": {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
    "patterned keys": {"type": "object", "patternProperties": {"^x[a-c]$": BOOLEAN}, "additionalProperties": False},
    "mixed enum": {"enum": ["red", "你好 🤗", 3.5, None, True, [1, 2], {"k": "v"}]},
    "const": record(version={"const": "line\nbreak"}, digit=DIGIT),
    "free string": {"type": "string"},
    "exact length": {"type": "string", "minLength": 7, "maxLength": 7},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    "formats": record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    "negative integer": {"type": "integer", "exclusiveMinimum": -250, "exclusiveMaximum": -17},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 1000},
    "fraction": record(share={"type": "number", "minimum": 0.25, "maximum": 0.75}),
    "several types": array({"type": ["boolean", "null", "integer"], "minimum": 1, "maximum": 99}, 2, 4),
    "tuple": {"type": "array", "prefixItems": [WORD, DIGIT, BOOLEAN], "items": False, "minItems": 3},
    "matrix": array(array(DIGIT, 2, 2), 2, 3),
    "records": array(record(id=DIGIT, tag={"enum": ["new", "old"]}), 1, 3),
    "any of": record(value={"anyOf": [NULL, DIGIT, array(BOOLEAN, 1, 2)]}),
    "one of": {"oneOf": [record(kind={"const": "dot"}), record(kind={"const": "square"}, side=DIGIT)]},
    "all of": {"allOf": [{"type": "integer", "minimum": 40}, {"maximum": 60}]},
    "references": {"$defs": {"at": record(x=DIGIT)}, **record(a={"$ref": "#/$defs/at"}, b={"$ref": "#/$defs/at"})},
    "recursive": record(value=DIGIT, next={"anyOf": [NULL, {"$ref": "#"}]}),
}


def test_200_sampled_outputs_validate_or_end_for_length(sdk):
    def sample(seed, name):
        return sdk.chat.completions.create(
            model=SMOLLM2,
            messages=[{"role": "user", "content": "Write a short example of JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": name, "schema": SCHEMAS[name]}},
            n=SAMPLES_PER_SCHEMA,
            temperature=1.0,
            seed=seed,
            max_tokens=64,
        ).choices

    with ThreadPoolExecutor(6) as pool:
        samples = dict(zip(SCHEMAS, pool.map(sample, range(len(SCHEMAS)), SCHEMAS), strict=True))
    for name, choices in samples.items():
        finished = [choice.message.content for choice in choices if choice.finish_reason != "length"]
        assert finished, f"no sample of {name!r} finished, so the schema was not tested"
        for text in finished:
            Validator(SCHEMAS[name], format_checker=Validator.FORMAT_CHECKER).validate(json.loads(text))

    choices = [choice for choices in samples.values() for choice in choices]
    endings, distinct = Counter(c.finish_reason for c in choices), len({c.message.content for c in choices})
    print(f"{len(SCHEMAS)} schemas: {dict(endings)}, {distinct} distinct")
    assert endings["stop"] + endings["length"] == 200
    assert endings["stop"] >= 160 and distinct >= 100
