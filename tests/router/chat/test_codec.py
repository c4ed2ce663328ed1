"""From a chat to a prompt and a grammar, on small templates that each have one habit of real ones."""

import pytest

from phalanx_router.chat.parser import Opening
from phalanx_router.chat.types import Chat, ChatMessage, FunctionCall, FunctionTool
from phalanx_router.engine.types import JsonSchema, Regex
from phalanx_router.errors import InvalidRequestError
from tests.support.chats import ASKED, ChatModel, encode_chat

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [FunctionTool("a", "Does it.", SCHEMA), FunctionTool("b")]
CALLS = [FunctionCall("call_1", "a", '{"n": 1}'), FunctionCall("call_2", "b", "")]
RESULTS = [ChatMessage("tool", f"r{index}", tool_call_id=call.id) for index, call in enumerate(CALLS)]
CALL = "<c>{{ c.function.name }} {{ c.function.arguments | tojson }}</c>"


def template(check="false", content="{{ m.content }}", call=CALL, tool="{{ t.function.name }}", prompt=""):
    return (
        f"{{% for t in tools or [] %}}{tool};{{% endfor %}}{{% for m in messages %}}"
        f"{{% if {check} %}}{{{{ raise_exception('no') }}}}{{% endif %}}[{{{{ m.role }}}}]{content}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant]{prompt}{{% endif %}}"
    )


def user(text):
    return ChatMessage("user", text)


@pytest.mark.parametrize(
    ("habit", "messages", "expected"),
    [
        ({}, [ChatMessage("developer", "s"), user(["x", "y"])], "[system]s[user]x\ny"),
        ({"content": "{% for p in m.content %}{{ p.text }}{% endfor %}"}, [user("x")], "[user]x"),
        ({"check": "m.role == 'system'"}, [ChatMessage("system", "s"), user("x")], "[user]s\n\nx"),
        (
            {"check": "m.role == 'system' and not loop.first"},
            [user("x"), ChatMessage("system", "s")],
            "[system]s[user]x",
        ),
        (
            {"check": "m.role != loop.cycle('user', 'assistant')"},
            [ChatMessage("assistant", "w"), user("x"), user("y")],
            "[user]Go on.[assistant]w[user]x\n\ny",
        ),
        (
            {"check": "m.tool_calls and m.tool_calls | length > 1"},
            [user("x"), ChatMessage("assistant", tool_calls=CALLS), *RESULTS[::-1]],
            '[user]x[assistant]<c>a {"n": 1}</c>[tool]r0[assistant]<c>b {}</c>[tool]r1',
        ),
        (
            {"check": "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"},
            [user("x"), ChatMessage("assistant", tool_calls=CALLS[1:]), RESULTS[1], user("y")],
            "[user]x[assistant]<c>b {}</c>[tool]r1[assistant]Done.[user]y",
        ),
        (
            {
                "call": "<c>{{ c.function.name + ' ' + c.function.arguments }}</c>",
                "content": "{{ m.name }}{{ m.content }}",
            },
            [user("x"), ChatMessage("assistant", tool_calls=CALLS[:1]), RESULTS[0]],
            '[user]x[assistant]<c>a {"n": 1}</c>[tool]ar0',
        ),
        (
            {
                "call": "<c>{{ c.id }} {{ c.function.arguments | tojson }}</c>",
                "content": "{{ m.tool_call_id }}{{ m.content }}",
            },
            [user("x"), ChatMessage("assistant", tool_calls=CALLS[1:]), RESULTS[1]],
            "[user]x[assistant]<c>functions.b:0 {}</c>[tool]functions.b:0r1",
        ),
        (
            {"content": "{% if m.thinking %}<t>{{ m.thinking }}</t>{% endif %}{{ m.content }}"},
            [user("x"), ChatMessage("assistant", "y", "hm"), user("z")],
            "[user]x[assistant]<t>hm</t>y[user]z",
        ),
    ],
)
def test_a_history_is_given_to_the_template_in_the_shape_that_it_takes(tmp_path, habit, messages, expected):
    assert ChatModel(tmp_path, template(**habit)).prompt(messages) == expected + "[assistant]"


@pytest.mark.parametrize(
    ("check", "messages", "expected"),
    [
        ("not m.content", [user("x"), ChatMessage("assistant", "", "hm"), user("y")], "[user]x[user]y"),
        ("tools and loop.last and m.role == 'system'", [ChatMessage("system", "s")], "[system]s[user]Go on."),
    ],
)
def test_a_history_that_the_template_refuses_is_changed_further(tmp_path, check, messages, expected):
    model = ChatModel(tmp_path, template(f"{check} and not m.tool_calls"))
    assert model.prompt(messages, TOOLS) == f"a;b;{expected}[assistant]"


def test_a_last_system_message_does_not_take_the_place_of_the_generation_prompt(tmp_path):
    model = ChatModel(tmp_path, "{% for m in messages %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>{% endfor %}")
    assert model.prompt([user("x"), ChatMessage("system", "s")]) == "<system>s</system><user>x</user>"


def test_a_system_message_that_goes_into_the_last_user_message_stays_there_during_calls(tmp_path):
    system = "{{ messages[0].content ~ '\\n\\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    model = ChatModel(tmp_path, template(content=system + "{{ m.content if m.role != 'system' }}"))
    asked = [ChatMessage("system", "s"), user("x")]
    for messages in (asked, [*asked, ChatMessage("assistant", tool_calls=CALLS), *RESULTS]):
        assert "[user]s\n\nx[assistant]" in model.prompt(messages)


@pytest.mark.parametrize("key", ["</end>", "</end", "</end ", "/end"])
def test_a_template_cannot_complete_a_control_token_that_a_key_begins(tmp_path, key):
    call = "<do {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<{{ k | trim }}>{{ v }}{% endfor %}"
    model = ChatModel(tmp_path, template(call=call + "</do>"), special=["</end>"])
    chat = Chat([user("x"), ChatMessage("assistant", tool_calls=[FunctionCall("1", "a", f'{{"{key}": "v"}}')])])
    ids = encode_chat(model.tokenizer, chat)
    assert f"<{key.strip()}>v" in model.tokenizer.decode(ids) and model.tokenizer.special_ids.isdisjoint(ids)


def test_a_template_that_knows_nothing_of_tools_is_not_given_their_role(tmp_path):
    model = ChatModel(tmp_path, "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]")
    prompt = model.prompt([user("x"), ChatMessage("assistant", tool_calls=CALLS[:1]), RESULTS[0]], TOOLS)
    assert prompt.endswith("</tool_call>[user]<tool_response>r0</tool_response>[assistant]")


def test_any_call_id_suits_a_template_that_wants_nine_characters(tmp_path):
    call = "{{ raise_exception('no') if c.id | length != 9 }}" + CALL + "#{{ c.id }}"
    model = ChatModel(
        tmp_path, template(call=call, content="{{ m.content }}{{ '#' ~ m.tool_call_id if m.tool_call_id }}")
    )
    prompt = model.prompt([*ASKED, ChatMessage("assistant", tool_calls=CALLS), *RESULTS])
    ids = [part[:9] for part in prompt.split("#")[1:]]
    assert ids[:2] == ids[2:] and ids[0] != ids[1]


def test_a_tool_needs_no_description_or_parameters(tmp_path):
    tool = "{{ t.function.name + ':' + t.function.description }}{{ t.function.parameters.properties | length }}"
    assert ChatModel(tmp_path, template(tool=tool)).prompt(ASKED, TOOLS).startswith("a:Does it.1;b:0;")


def test_a_final_message_is_continued_with_its_white_space(tmp_path):
    model, messages = (
        ChatModel(tmp_path, template(content="{{ m.content | trim }}.")),
        [*ASKED, ChatMessage("assistant", "1, ")],
    )
    assert model.prompt(messages, continue_final_message=True) == "[user]Hello.[assistant]1, "
    assert model.prompt(messages, add_generation_prompt=False) == "[user]Hello.[assistant]1,."


@pytest.mark.parametrize(
    ("lead", "said", "expected"),
    [
        ("", "So", ("", "a</think>b")),
        ("", "<think>So", ("a", "b")),
        ("<think>", "So", ("a", "b")),
        ("<think>", "Hm.</think>So", ("", "a</think>b")),
    ],
)
def test_a_final_message_may_be_continued_inside_its_reasoning(tmp_path, lead, said, expected):
    content = f"{{{{ '{lead}' if loop.last and m.role == 'assistant' }}}}{{{{ m.content }}}}"
    model = ChatModel(tmp_path, template(content=content), reasoning="qwen3")
    plan = model.plan(messages=[*ASKED, ChatMessage("assistant", said)], continue_final_message=True)
    assert model.parse(plan, "a</think>b")[:2] == expected


@pytest.mark.parametrize("grammar", [None, Regex("a")])
@pytest.mark.parametrize("name", ["hermes", "llama3_json"])
def test_a_required_call_is_read_after_a_continued_message(tmp_path, name, grammar):
    model, messages = ChatModel(tmp_path, calls=name), [*ASKED, ChatMessage("assistant", "")]
    plan = model.plan(TOOLS, grammar, messages, tool_choice="required", continue_final_message=True)
    assert not model.refused(plan, text := model.codec.output.calls.write([("a", {"n": 1})]))
    assert model.parse(plan, text) == ("", "", [("a", {"n": 1})])


@pytest.mark.parametrize(
    ("effort", "word"), [(None, ""), ("minimal", "low"), ("medium", "high"), ("max", "high"), ("none", "none")]
)
def test_an_effort_becomes_the_nearest_that_the_template_has(tmp_path, effort, word):
    source = template(
        "reasoning_effort and reasoning_effort not in ['none', 'low', 'high']", prompt="{{ reasoning_effort }}"
    )
    assert ChatModel(tmp_path, source).prompt(reasoning_effort=effort) == f"[user]Hello[assistant]{word}"


@pytest.mark.parametrize(
    "fields",
    [{"reasoning_effort": "none"}, {"max_reasoning_tokens": 0}, {"template_arguments": {"enable_thinking": False}}],
)
def test_thinking_can_be_switched_off_where_the_template_has_no_switch(tmp_path, fields):
    model = ChatModel(tmp_path, template(prompt="<think>"))
    assert model.plan().rules.opening is Opening.IN_REASONING
    assert model.prompt(**fields).endswith("<think></think>")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"template_arguments": {"enable_thinkng": False}}, "the template reads enable_thinking"),
        ({"template_arguments": {"messages": []}}, "may not set messages"),
        ({"tools": [*TOOLS, TOOLS[0]]}, "two functions with one name: a"),
        ({"tools": TOOLS, "allowed_tools": ["c"]}, "not in `tools`: c"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": [FunctionTool('a"b')], "tool_choice": "required"}, "cannot write"),
    ],
)
def test_refusals(tmp_path, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        ChatModel(tmp_path).plan(**fields)


def test_text_or_a_call_is_one_grammar(tmp_path):
    model, strict = ChatModel(tmp_path), [FunctionTool("a", parameters=SCHEMA, strict=True), FunctionTool("b")]

    def call(name, arguments):
        return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

    right, wrong, thought = call("a", '{"n": 1}'), call("a", '{"m": 1}'), "<think>a < b</think>\n\n"
    for plan, allowed, refused in [
        (
            model.plan(strict),
            ["Any <text>", f"{thought}So:\n{right}\n" + call("b", '{"any": []}')],
            [wrong, f"So: {wrong}"],
        ),
        (model.plan(strict, parallel_tool_calls=False), [right], [f"{right}\n{right}"]),
        (model.plan(TOOLS, allowed_tools=["b"]), ["Text", call("b", "{}")], [right]),
        (model.plan(TOOLS, allowed_tools=[]), ["Text"], [right]),
        (model.plan(TOOLS, tool_choice="required"), [thought + right], ["Text", thought, wrong]),
        (model.plan(strict, JsonSchema(SCHEMA)), ['{"n": 2}', thought + '{"n": 2}', right], ["Text", wrong]),
        (model.plan(grammar=Regex("a+"), enable_thinking=False), ["aa"], [thought + "aa"]),
    ]:
        assert [model.refused(plan, text) for text in allowed] == [""] * len(allowed)
        assert all(model.refused(plan, text) for text in refused)
    assert model.plan(TOOLS).grammar is None


def test_a_format_that_no_table_has_is_derived(tmp_path):
    arguments = "{% for k, v in c.function.arguments.items() %}<set {{ k }}>{{ v }}</set>{% endfor %}"
    call = "<do {{ c.function.name }}>" + arguments + "</do>"
    content = "{% if m.reasoning %}<hm>{{ m.reasoning }}</hm>{% endif %}{{ m.content }}"
    model = ChatModel(tmp_path, template(call=call, content=content))
    assert not model.codec.warnings
    assert model.parse(model.plan(TOOLS), "<hm>So.</hm>Ok<do a><set n>5</set></do>") == ("So.", "Ok", [("a", {"n": 5})])


def test_an_unknown_format_is_warned_of_unless_a_flag_names_one(tmp_path):
    source = template(call="<c>{{ c.function.arguments.values() | join }} to {{ c.function.name }}</c>")
    assert ["--tool-call-parser" in warning for warning in ChatModel(tmp_path, source).codec.warnings] == [True]
    model = ChatModel(tmp_path, source, calls="gemma4", reasoning="mistral")
    assert not model.codec.warnings
    assert model.parse(model.plan(TOOLS), "[THINK]a[/THINK]<|tool_call>call:a{n:5}<tool_call|>") == (
        "a",
        "",
        [("a", {"n": 5})],
    )


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ({"open": "<go>", "close": "</go>", "content": "json"}, '<go>{"name": "a", "arguments": {"n": 5}}</go>'),
        (
            {"open_pattern": r"<go (?P<name>\w+)>\s*", "close_pattern": r"</go>\s*", "content": "json"},
            '<go a>{"n": 5}</go>',
        ),
        (
            {
                "open_pattern": r"(?:<all>)?<go (?P<name>[^>]+)>",
                "close": "</go>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<v (?P<key>\w+)>\s*(?P<value>.*?)\s*</v>"},
            },
            "<go a>\n<v n>\n5\n</v>\n</go>",
        ),
        (
            {
                "open_pattern": r"<all>\s*<go=(?P<name>[^>]+)>",
                "close": "</all>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<v=(?P<key>\w+)>(?P<value>.*?)</v>"},
            },
            "<all>\n<go=a>\n<v=n>5</v>\n</go>\n</all>",
        ),
        ({"open_pattern": r"<go (?P<name>\w+)>\n", "close": "</go>", "content": "kv-lines"}, "<go a>\nn: 5\n</go>"),
        ({"open": "<go>", "close": "</go>", "content": "python-call-list"}, "<go>[a(n=5)]</go>"),
    ],
)
def test_a_tokenizers_response_template_is_followed(tmp_path, calls, text):
    fields = {"thinking": {"open": "<hm>", "close_pattern": r"</hm>\s*"}, "tool_calls": calls, "content": {}}
    model = ChatModel(tmp_path, template(call=""), response_template={"fields": fields})
    assert not model.codec.warnings
    assert model.parse(model.plan(TOOLS), f"<hm>So.</hm>\n{text}") == ("So.", "", [("a", {"n": 5})])


def test_a_broken_response_template_is_warned_of(tmp_path):
    model = ChatModel(tmp_path, response_template={"fields": {"tool_calls": {"open_pattern": "("}}})
    assert ["response_template is not used" in warning for warning in model.codec.warnings] == [True]
