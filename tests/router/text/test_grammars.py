"""Building one grammar from tools' schemas and users' grammars, and the trial that it must pass."""

import asyncio
from types import SimpleNamespace

import pytest

from phalanx_router.engine.types import JsonSchema, LarkGrammar, Regex
from phalanx_router.errors import InvalidRequestError
from phalanx_router.text.grammar_checker import GrammarChecker
from phalanx_router.text.grammars import LarkBuilder, literal
from phalanx_router.text.json_schema.nodes import Node
from tests.support.checkpoints import write_tokenizer
from tests.support.grammar_walks import Language

STRING = {"type": "string"}


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    async def no_fault(grammar):
        return ""

    write_tokenizer(directory := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = SimpleNamespace(path=directory / "tokenizer.json", eos_ids={0})
    checker = GrammarChecker(tokenizer, SimpleNamespace(prepare_grammar=no_fault), num_workers=1)
    with asyncio.Runner() as runner:
        yield lambda source: runner.run(checker.prepare(source))
        runner.run(checker.aclose())


def calls(**schemas):
    builder = LarkBuilder(())
    options = []
    for name, schema in schemas.items():
        with builder.parameters_of(name, schema) as node:
            options.append(f"{literal(name)} {builder.schemas.json(node)}")
    return builder.finish(" | ".join(options))


def nested(grammar):
    builder = LarkBuilder(())
    return builder.finish(f'"<" ({builder.answer(grammar)} | {builder.answer(JsonSchema({"const": {}}))}) ">"')


def test_a_plain_list_of_parameters_is_complete():
    allowed = Language(calls(none={}, plain={"properties": {"a": STRING}}, free={"type": "object"}))
    assert [name for name in ("none", "plain", "free") if name + '{"b": 1}' in allowed] == ["free"]
    assert "none{}" in allowed and 'plain{"a": ""}' in allowed


def test_parameters_that_are_no_object_are_refused():
    with pytest.raises(InvalidRequestError, match="the tool total, whose schema at #/type cannot be enforced"):
        calls(total={"type": "array", "items": STRING})


def raw_string(builder, node):
    return builder.schemas.raw_string(builder.schemas.cases.of([node]), node.pointer)


def test_parameters_are_compiled_one_by_one():
    properties = {"size": {"$ref": "#/$defs/size"}, "next": {"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]}}
    definitions = {"size": {**STRING, "enum": ['5"', "6"]}, "link": {"type": "object", "properties": properties}}
    builder = LarkBuilder(())
    with builder.parameters_of("link", {"$ref": "#/$defs/link", "$defs": definitions}) as node:
        size, following = node.children("properties")
        allowed = Language(builder.finish(f'{raw_string(builder, size)} ";" {builder.schemas.json(following)}'))
    assert '5";{"size": "5\\"", "next": null}' in allowed
    assert "7;null" not in allowed and '6;{"size": "7"}' not in allowed


@pytest.mark.parametrize(
    ("schema", "fitting", "other"),
    [
        ({"minLength": 2, "maxLength": 3}, '"\né', "abcd"),
        ({"pattern": "^a|b$"}, "a\\c", "cab "),
        ({"pattern": r"^(?!-)[a-z-]+\$"}, "a-$!", "-a$"),
        ({"format": "date"}, "2024-01-31", "2024-04-31"),
    ],
)
def test_a_raw_string_fits_its_schema(schema, fitting, other):
    builder = LarkBuilder(())
    allowed = Language(builder.finish(raw_string(builder, Node({**STRING, **schema}))))
    assert (fitting in allowed, other in allowed) == (True, False)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"pattern": "(?<!-)a"}, "#/properties/v/pattern cannot be enforced: look-behind"),
        ({**STRING, "pattern": "^a{5}$", "maxLength": 3}, "#/properties/v allows no text"),
        ({**STRING, "pattern": "a.{200}$", "minLength": 800, "maxLength": 900}, "#/properties/v .*(fuel|costly)"),
        ({"type": "number", "multipleOf": 1 / 3}, "#/properties/v cannot be enforced: Value for 'multipleOf'"),
    ],
)
def test_a_refusal_names_the_tool_also_from_the_trial(prepare, part, message):
    healthy = {"properties": {"v": {"format": "uuid"}}}
    for name in ("post_letter", "same_again"):
        with pytest.raises(InvalidRequestError, match=f"`tools` has the tool {name}, whose schema at {message}"):
            prepare(calls(before=healthy, **{name: {"properties": {"v": part}}}, after=healthy))


def test_a_trial_that_dies_refuses_only_its_grammar(prepare):
    chain = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(20000)) + 'r20000: "b"'
    with pytest.raises(InvalidRequestError, match="`grammar` is too costly"):
        prepare(nested(LarkGrammar(chain)))
    prepare(nested(Regex("a+")))


def test_512_tools_and_one_with_2000_parameters(prepare):
    def tool(number):
        kinds = [STRING, {"type": "integer", "minimum": number}, {"enum": ["a", "b"]}, {"items": {"format": "uri"}}]
        return {"properties": {f"p{number}_{n}": kinds[n % 4] for n in range(8)}, "required": [f"p{number}_1"]}

    wide = {"properties": {f"p{n}": STRING for n in range(2000)}}
    source = calls(**{f"tool{number}": tool(number) for number in range(512)}, wide=wide)
    prepare(source)
    allowed = Language(source)
    assert 'tool300{"p300_1": 300, "p300_6": "b"}' in allowed and 'tool300{"p300_1": 299}' not in allowed
    assert 'wide{"p7": "", "p1999": ""}' in allowed


@pytest.mark.parametrize(
    ("source", "fitting", "other"),
    [
        ('start: r_0+ // }\nr_0: "(" r_0? ")" | "}"', "(())}", "(()"),
        ('start: INT ("+" INT)*\n%import common.INT\n%ignore " "', "1 + 23", "1 +"),
        ('start: "=" %json {"type": "integer"} | /::=/', "=12", "=a"),
        ('# plurals\nroot ::= [a-z]+ "s" accent?\naccent ::= "\\u00e9" | [\\u0041]', "catsé", "cat"),
        ('root ::= "(" root ")" | [0-9]', "((1))", "((1)"),
    ],
)
def test_a_users_grammar_is_nested(prepare, source, fitting, other):
    prepare(whole := nested(LarkGrammar(source)))
    allowed = Language(whole)
    assert [f"<{text}>" in allowed for text in (fitting, "{}", other)] == [True, True, False]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('start: "a"\n} | /.*/ | %lark {\nstart: "b"', r"2\(1\): expecting rule"),
        ('start: "a" /', "lexer error"),
        ('{"grammars": [{"lark_grammar": "start: /a/"}]}', "expecting rule"),
        ("start: a\n\na: r_0", r'3\(4\): unknown name: "r_0"'),
        ("", "Empty grammar"),
        ("start[temperature=2]: /a+/", "temperature= is not supported"),
        ('start[stop="b"]: /a+/', "use suffix="),
        ("root ::= missing", "is not valid GBNF: Rule 'missing' not found"),
        ("root ::= " + "(" * 2000, "is not valid GBNF"),
        ('root ::= "a"\n' * 300, "256 rules"),
        ('start: "\ud83d"', "lone surrogate"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_grammar_is_refused_with_its_own_line_numbers(prepare, source, message):
    with pytest.raises(InvalidRequestError, match=f"`grammar` .*{message}"):
        prepare(nested(LarkGrammar(source)))


@pytest.mark.parametrize(("pattern", "text"), [("", ""), ("a/ | /b\n", "a/ ")])
def test_a_regex_stays_a_regex(pattern, text):
    allowed = Language(nested(Regex(pattern)))
    assert f"<{text}>" in allowed and "<a>" not in allowed
