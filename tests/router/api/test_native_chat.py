"""Tools and reasoning over gRPC, through the Python client and `phalanx chat`, against a scripted model."""

import json
import pickle
from types import SimpleNamespace

import grpc
import pytest
from click.testing import CliRunner

from phalanx import AsyncClient, Client, ContextLengthError, PhalanxError
from phalanx._requests import generate_call
from phalanx.v1 import generation_pb2 as pb
from phalanx_launcher.commands.cli import main
from phalanx_router.api.native.chat import MAX_CALLS_AND_PARTS, translate_chat
from phalanx_router.chat.types import Chat, ChatMessage, FunctionCall, FunctionTool
from phalanx_router.errors import InvalidRequestError
from tests.support.scripted import scripted_server

LIMIT = 2048
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
ASKED = {"role": "user", "content": "Weather?"}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


@pytest.fixture(scope="module")
def api():
    api = SimpleNamespace(says="Hi.")
    with scripted_server(lambda _: api.says, max_total_tokens=LIMIT) as server, Client(server.address) as client:
        api.server, api.client = server, client
        yield api


def whole(client, prompt, **options):
    return client.generate(prompt, **options)


def last_of_stream(client, prompt, **options):
    return list(client.generate_stream(prompt, **options))[-1]


@pytest.mark.parametrize("ask", [whole, last_of_stream])
def test_a_tool_loop(api, ask):
    api.says, history = "<think>Ask.</think>Looking." + CALL, [ASKED]
    reply = ask(api.client, history, tools=[WEATHER])
    [call] = reply.message.tool_calls
    assert (reply.message.role, reply.message.reasoning, reply.message.content) == ("assistant", "Ask.", "Looking.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
    assert reply.summary.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert 0 < reply.summary.usage.reasoning_tokens < reply.summary.usage.output_tokens

    api.says = "It rains."
    history += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    reply = ask(api.client, history, tools=[WEATHER])
    assert reply.message == pb.ChatMessage(role="assistant", content="It rains.")
    assert reply.summary.finish_reason == pb.FINISH_REASON_EOS_TOKEN
    assert all(piece in api.server.prompts[-1] for piece in ("Looks outside.", "Ask.", CALL, "<tool_response>\nRain"))


async def test_the_events_add_up_to_the_last_message(api):
    api.says = "<think>Ask.</think>Looking." + CALL + "\n" + CALL
    async with AsyncClient(api.server.address) as client:
        replies = [each async for each in client.generate_stream([ASKED], tools=[WEATHER])]
    total = pb.ChatMessage(role="assistant")
    for event in (event for reply in replies for event in reply.events):
        total.content += event.text
        total.reasoning += event.reasoning
        if event.HasField("tool_call"):
            total.tool_calls.append(event.tool_call)
        if event.arguments:
            total.tool_calls[-1].arguments += event.arguments
    assert total == replies[-1].message and len(total.tool_calls) == 2
    assert "".join(reply.text for reply in replies) == "Looking."
    assert not any(reply.HasField("message") for reply in replies[:-1])


def test_a_text_prompt_has_no_events_and_its_stop_is_named(api):
    api.says = "one two three"
    replies = list(api.client.generate_stream("Count:", stop=["never", "two"]))
    assert not any(reply.events or reply.HasField("message") for reply in replies)
    assert replies[-1].summary.stop_sequence == "two"


def test_every_field_of_a_chat_can_be_given():
    def translated(messages, **options):
        return translate_chat(generate_call(messages, options, ())["request"].chat)

    calls = [{"id": "1", "name": "weather", "arguments": {"b": 2**60, "a": 1}}, pb.ToolCall(id="2", name="clock")]
    messages = [
        pb.ChatMessage(role="user", content_parts=["One.", "Two."], name="Ada"),
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    options = {
        "tool_choice": "required",
        "allowed_tools": [],
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "enable_thinking": False,
        "max_reasoning_tokens": 0,
        "add_generation_prompt": False,
        "continue_final_message": True,
        "template_arguments": {"date": None},
    }
    assert {*options, "messages", "tools"} == Chat.__dataclass_fields__.keys()
    expected_calls = [FunctionCall("1", "weather", f'{{"b": {2**60}, "a": 1}}'), FunctionCall("2", "clock", "")]
    assert translated(messages, tools=[WEATHER | {"strict": False}, pb.Tool(name="clock")], **options) == Chat(
        [
            ChatMessage("user", ["One.", "Two."], tool_calls=[], name="Ada"),
            ChatMessage("assistant", "", "Hm.", expected_calls),
            ChatMessage("tool", "Rain", tool_calls=[], tool_call_id="1"),
        ],
        [FunctionTool("weather", "Looks outside.", CITY, False), FunctionTool("clock")],
        **options,
    )
    plain = Chat([ChatMessage("user", "Weather?", tool_calls=[])], [])
    assert translated([ASKED]) == translated([ASKED], **dict.fromkeys([*options, "tools"])) == plain


@pytest.mark.parametrize(
    ("message", "options", "field"),
    [
        (ASKED | {"content_parts": ["Too."]}, {}, "messages.0"),
        ({"role": "user", "content_parts": [""] * (MAX_CALLS_AND_PARTS + 1)}, {}, "messages"),
        (ASKED, {"tools": [{"name": "a", "parameters": "{"}]}, "tools.0.parameters"),
        (ASKED, {"tools": [{"name": "a", "parameters": "[]"}]}, "tools.0.parameters"),
        (ASKED, {"tools": [{"name": "a", "parameters": '{"a": NaN}'}]}, "tools.0.parameters"),
        (ASKED, {"tools": [{"name": "a", "parameters": '{"a":' * 10_000}]}, "tools.0.parameters"),
        (ASKED, {"tools": [{"name": "a", "parameters": "[" * 1_000_000}]}, "chat"),
        (ASKED, {"tools": [{"name": f"t{number}"} for number in range(600)]}, "tools"),
        (ASKED, {"tools": [WEATHER, WEATHER]}, "tools"),
        (ASKED, {"tools": [{"name": ""}]}, "tools"),
        (ASKED, {"tool_choice": "required"}, "tool_choice"),
        (ASKED, {"tools": [WEATHER], "allowed_tools": "clock"}, "allowed_tools"),
        (ASKED, {"reasoning_effort": "lots"}, "reasoning_effort"),
        (ASKED, {"template_arguments": "1"}, "template_arguments"),
        (ASKED, {"min_new_tokens": 9, "max_new_tokens": 3}, "min_new_tokens"),
        (ASKED, {"lark": "start: missing"}, "grammar"),
    ],
)
def test_a_bad_chat_names_its_field(api, message, options, field):
    with pytest.raises(PhalanxError, match=f"INVALID_ARGUMENT: `{field}` ") as caught:
        api.client.generate([message], **options)
    assert not isinstance(caught.value, ContextLengthError)


def test_chat_options_that_cannot_apply_are_refused(api):
    with pytest.raises(TypeError, match="tools can only be given with a prompt of chat messages"):
        api.client.generate("Weather?", tools=[WEATHER])
    with pytest.raises(ValueError, match="allowed_tools can name a function"):
        api.client.generate([ASKED], tool_choice="weather")
    with pytest.raises(InvalidRequestError, match="`tool_choice` has the unknown value 7"):
        translate_chat(pb.Chat(tool_choice=7))


def test_a_lark_grammar_holds_the_answer(api):
    api.says = "((x))"
    assert api.client.generate([ASKED], lark='start: item\nitem: "x" | "(" item ")"').text == "((x))"
    with pytest.raises(PhalanxError, match="INTERNAL"):  # the script does not fit the grammar
        api.client.generate([ASKED], lark='start: "x"')


async def test_an_overflow_has_an_error_of_its_own(api):
    api.says, prompt = "one two", [65] * (LIMIT - 3)
    for ask in (whole, last_of_stream):
        with pytest.raises(ContextLengthError) as caught:
            ask(api.client, prompt, max_new_tokens=9)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.input_tokens, error.new_tokens, error.limit) == (LIMIT - 3, 9, LIMIT)
        assert error.code == grpc.StatusCode.INVALID_ARGUMENT
    async with AsyncClient(api.server.address) as client:
        with pytest.raises(ContextLengthError) as caught:
            await anext(client.generate_stream([65] * LIMIT))
        assert (caught.value.input_tokens, caught.value.new_tokens, caught.value.limit) == (LIMIT, 0, LIMIT - 1)
        assert (await client.generate(prompt, max_new_tokens=9, clamp_new_tokens=True)).text == "one"


async def test_tokenize_and_detokenize(api):
    api.says = "Hi."
    api.client.generate([ASKED], tools=[WEATHER])
    ids = [token.id for token in api.client.tokenize([ASKED], tools=[WEATHER])]
    async with AsyncClient(api.server.address) as client:
        assert await client.detokenize(ids) == api.client.detokenize(ids) == api.server.prompts[-1]
    assert api.client.detokenize([]) == ""
    for refused in ([api.client.info().vocab_size], [65] * 200_000):
        with pytest.raises(PhalanxError, match="INVALID_ARGUMENT: `token_ids` "):
            api.client.detokenize(refused)
    with pytest.raises(PhalanxError, match="INVALID_ARGUMENT: `add_special_tokens` "):
        api.client.tokenize([ASKED], add_special_tokens=True)
    with pytest.raises(ContextLengthError):
        api.client.tokenize("a" * 140_000)


def test_the_commands_keep_reasoning_out_of_the_answer(api):
    def run(*arguments, typed=None):
        return CliRunner().invoke(main, [*arguments, "--address", api.server.address], input=typed)

    api.says = "<think>Hm.</think>Hi."
    once = run("generate", "Hello", "--reasoning-effort", "low")
    assert (once.stdout, once.stderr) == ("Hi.\n", "Hm.\n\n")
    twice = run("chat", typed="one\ntwo\n")
    assert twice.stdout == "Hi.\nHi.\n" and twice.stderr.count("Hm.") == 2 and "Hi." in api.server.prompts[-1]
    assert "`reasoning_effort` must be one of" in run("generate", "Hello", "--reasoning-effort", "lots").stderr
    assert run("generate", "Hello", "--raw", "--reasoning-effort", "low").exit_code == 2
