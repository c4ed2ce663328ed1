"""The Messages API, against a scripted model. tests/clients checks its replies with Anthropic's SDK."""

import json
from types import SimpleNamespace

import httpx
import pytest

from phalanx_router.api.anthropic.bodies import MAX_BLOCKS, CountTokensBody
from phalanx_router.api.anthropic.conversation import translate
from phalanx_router.chat.types import ChatMessage, FunctionCall, FunctionTool
from tests.support.checkpoints import BOS
from tests.support.fake_shard import fake_router, last_admission
from tests.support.scripted import scripted_server

LIMIT = 4096
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
ASKED = {"role": "user", "content": "Weather?"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Zürich", "day": None}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **fields}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def chat_of(*messages, **fields):
    return translate(CountTokensBody.model_validate({"messages": list(messages or [ASKED]), **fields}))[0]


def events_of(reply):
    events = []
    for frame in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def added_up(events):
    """Also checks that the events come in the protocol's order."""
    start, *middle, ending, stop = [each for each in events if each["type"] != "ping"]
    assert [each["type"] for each in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks, block = [], None
    for each in middle:
        assert each["index"] == len(blocks) and (block is None) == (each["type"] == "content_block_start")
        if block is None:
            block = each["content_block"]
        elif each["type"] == "content_block_delta":
            [(key, piece)] = [item for item in each["delta"].items() if item[0] != "type"]
            block[key] = block.get(key, "") + piece
        else:
            blocks.append(block | ({"input": json.loads(raw)} if (raw := block.pop("partial_json", "")) else {}))
            blocks[-1].pop("partial_json", None)
            block = None
    assert block is None
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


@pytest.fixture(scope="module")
def api():
    api = SimpleNamespace(says="Hi.")
    with (
        scripted_server(lambda _: api.says, api_key=["key"], max_total_tokens=LIMIT) as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "key"}, timeout=60) as http,
    ):

        def post(says="Hi.", **fields):
            api.says = says
            body = {"model": "scripted", "max_tokens": 32000, "messages": [ASKED], **fields}
            return http.post("/v1/messages?beta=true", json=body)

        def create(says="Hi.", stream=False, **fields):
            reply = post(says, stream=stream, **fields)
            assert reply.status_code == 200, reply.text
            message = added_up(events_of(reply)) if stream else reply.json()
            assert message["id"] == f"msg_{reply.headers['request-id']}"
            return message

        vars(api).update(http=http, post=post, create=create, server=server)
        yield api


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_a_tool_loop_with_thinking(api, stream):
    says = "<think>Ask twice.</think>Looking." + call("weather", '{"city": "Zürich"}') + "\n" + call("clock", "{}")
    first = api.create(says, stream, tools=[WEATHER, CLOCK])
    thought, words, *uses = first["content"]
    assert (thought["type"], thought["thinking"], words) == ("thinking", "Ask twice.", text("Looking."))
    assert [(use["name"], use["input"]) for use in uses] == [("weather", {"city": "Zürich"}), ("clock", {})]
    assert thought["signature"] and uses[0]["id"] != uses[1]["id"]
    assert (first["stop_reason"], first["stop_sequence"], first["model"]) == ("tool_use", None, "scripted")
    assert 0 < first["usage"]["output_tokens_details"]["thinking_tokens"] < first["usage"]["output_tokens"]

    results = [result("Rain", tool_use_id=uses[0]["id"]), result("No clock", tool_use_id=uses[1]["id"], is_error=True)]
    history = [ASKED, turn("assistant", *first["content"]), turn("user", *results)]
    second = api.create("It rains.", stream, tools=[WEATHER, CLOCK], messages=history)
    assert (second["content"], second["stop_reason"]) == ([text("It rains.")], "end_turn")
    for piece in ("Ask twice.", '{"city": "Zürich"}', "<tool_response>\nRain", "<tool_response>\nError: No clock"):
        assert piece in api.server.prompts[-1]


@both_ways
def test_omitted_thinking_comes_back_in_its_signature(api, stream):
    thinking = {"type": "adaptive", "display": "omitted"}
    content = api.create("<think>Grüße.</think>" + call("clock", "{}"), stream, tools=[CLOCK], thinking=thinking)[
        "content"
    ]
    assert content[0]["thinking"] == ""
    history = [ASKED, turn("assistant", *content), turn("user", result("Noon", tool_use_id=content[1]["id"]))]
    api.create(messages=history, tools=[CLOCK], thinking=thinking)
    assert "Grüße." in api.server.prompts[-1]


@both_ways
@pytest.mark.parametrize(
    ("fields", "said", "reason", "sequence"),
    [
        ({"stop_sequences": ["never", "wo t"]}, "one t", "stop_sequence", "wo t"),
        ({"max_tokens": 3}, "one", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
    ],
)
def test_stop_reasons(api, stream, fields, said, reason, sequence):
    message = api.create("one two three", stream, **fields)
    assert message["content"] == ([text(said)] if said else [])
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


@both_ways
def test_a_full_context_ends_the_answer_and_then_refuses_the_prompt(api, stream):
    empty = api.http.post("/v1/messages/count_tokens", json={"messages": [{"role": "user", "content": "x"}]})
    room = LIMIT - empty.json()["input_tokens"] + 1
    message = api.create("one two", stream, messages=[{"role": "user", "content": "x" * (room - 3)}])
    assert (message["content"], message["stop_reason"]) == ([text("one")], "model_context_window_exceeded")
    reply = api.post(stream=stream, messages=[{"role": "user", "content": "x" * (room + 5)}])
    error = {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {LIMIT + 5} tokens > {LIMIT - 1} maximum",
    }
    assert (reply.status_code, reply.json()) == (400, {"type": "error", "error": error})


@both_ways
def test_the_counts_of_the_input_add_up_to_count_tokens(api, stream):
    fields = {"system": [text(f"{stream} " * 40, **CACHED)], "tools": [WEATHER], "messages": [ASKED]}
    count = api.http.post("/v1/messages/count_tokens", json=fields).json()["input_tokens"]
    cold, warm = (api.create(stream=stream, **fields)["usage"] for _ in range(2))
    for usage in (cold, warm):
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"] == count
    assert warm["input_tokens"] < 64 < cold["input_tokens"]
    assert events_of(api.post(stream=True, **fields))[0]["message"]["usage"]["input_tokens"] == warm["input_tokens"]


def test_a_stop_after_a_whole_call_is_tool_use(api):
    message = api.create(call("clock", "{}") + "Result: noon", tools=[CLOCK], stop_sequences=["Result:"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)


def test_a_thinking_budget_ends_the_thinking(api):
    message = api.create("<think>On and on and on.</think>Hi.", thinking={"type": "enabled", "budget_tokens": 6})
    thought, words = message["content"]
    assert thought["thinking"].startswith("On a") and len(thought["thinking"]) <= 6 and words == text("Hi.")


def test_a_final_assistant_message_is_continued(api):
    message = api.create("B)", messages=[ASKED, {"role": "assistant", "content": "The answer is ("}])
    assert message["content"] == [text("B)")] and api.server.prompts[-1].endswith("The answer is (")
    assert chat_of(ASKED, {"role": "assistant", "content": ""}) == chat_of(ASKED)


@pytest.mark.parametrize(
    ("arguments", "fields", "expected"),
    [
        ('{"city": "Bern", "day": "Monday morning"}', {"stop_sequences": ["morning"]}, {"city": "Bern"}),
        ('{"city": 1e999}', {}, {"INVALID_JSON": '{"city": 1e999}'}),
    ],
)
def test_the_input_of_a_broken_call_is_still_an_object(api, arguments, fields, expected):
    [use] = api.create(call("weather", arguments), tools=[WEATHER], **fields)["content"]
    assert use["input"] == expected


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        ({"output_config": {"format": {"type": "json_schema", "schema": CITY}}}, '{"city": "Bern"}', "Bern"),
        ({"output_format": {"type": "json_schema", "schema": CITY}}, '{"city": "Bern"}', "Bern"),
        ({"tools": [WEATHER | {"strict": True}]}, "Hi.", call("weather", '{"city": 1}')),
        ({"tools": [CLOCK], "tool_choice": {"type": "any"}}, call("clock", "{}"), "Hi."),
    ],
)
def test_the_model_is_held_to_what_was_asked(api, fields, allowed, barred):
    assert api.create(allowed, **fields)["stop_reason"] in ("end_turn", "tool_use")
    assert api.post(barred, **fields).status_code == 500  # the script does not fit the grammar


@both_ways
def test_server_tools_are_left_out_and_named(api, stream):
    reply = api.post(stream=stream, tools=[SEARCH, WEATHER], mcp_servers=[{"type": "url", "name": "docs"}])
    assert reply.headers["x-phalanx-ignored-tools"] == "web_search_20250305,mcp_servers"
    assert "weather" in api.server.prompts[-1] and "web_search" not in api.server.prompts[-1]
    assert "x-phalanx-ignored-tools" not in api.post(stream=stream).headers


def test_what_a_coding_agent_sends(api):
    message = api.create(
        stream=True,
        system=[text("x-anthropic-billing-header: cc_version=1;"), text("Be brief.", **CACHED)],
        messages=[turn("user", text("A reminder."), text("Hello.")), turn("system", text("On Linux.", **CACHED))],
        tools=[WEATHER, CLOCK | {"defer_loading": True}],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    prompt = api.server.prompts[-1]
    assert message["content"] == [text("Hi.")]
    assert all(piece in prompt for piece in ("Be brief.", "A reminder.\nHello.", "On Linux.", "weather"))
    assert not any(piece in prompt for piece in ("billing", "clock", "someone"))


def test_blocks_become_messages():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Take a coat."}}
    thoughts = [
        {"type": "thinking", "thinking": "Hm.", "signature": "theirs"},
        {"type": "thinking", "thinking": "", "signature": "dGhlaXJz"},
        {"type": "thinking", "thinking": "", "signature": "phalanx0é"},
        {"type": "redacted_thinking", "data": "theirs"},
    ]
    chat = chat_of(
        ASKED,
        turn("user", document),
        turn("system", text("For one turn."), clear_at="next_user_message"),
        turn("assistant", *thoughts, text("Let me "), text("see.", citations=None)),
        turn("assistant", USE),
        turn("user", text("Well?"), result([text("Down"), text("again")], status="failed")),
        turn("system", text("For this turn."), clear_at="next_user_message"),
        system=[text("One."), text("Two.")],
    )
    arguments = '{"city": "Zürich", "day": null}'
    assert chat.messages == [
        ChatMessage("system", ["One.", "Two."]),
        ChatMessage("user", ["Weather?", "Notes\nTake a coat."]),
        ChatMessage("assistant", "Let me see.", "Hm.", [FunctionCall("toolu_1", "weather", arguments)]),
        ChatMessage("tool", "Error: Down\nagain", tool_call_id="toolu_1"),
        ChatMessage("user", "Well?"),
        ChatMessage("system", "For this turn."),
    ]


def test_messages_load_add_and_remove_tools():
    def offered(*later, tools=(WEATHER, CLOCK | {"defer_loading": True}), **fields):
        return [tool.name for tool in chat_of(ASKED, *later, tools=list(tools), **fields).tools]

    def change(kind, **tool):
        return turn("system", {"type": kind, "tool": {"type": "tool_reference", **tool}})

    found = turn("user", result([{"type": "tool_reference", "tool_name": name} for name in ("clock", "gone")]))
    assert offered() == ["weather"]
    assert offered(turn("assistant", USE), found) == ["weather", "clock"]
    assert (
        chat_of(found, tools=[CLOCK]).messages[0].text
        == "The tool clock is now available.\nThe tool gone is not available."
    )
    assert offered(tool_choice={"type": "tool", "name": "clock"}) == ["weather", "clock"]
    assert offered(change("tool_addition", name="clock"), change("tool_removal", name="weather")) == ["clock"]
    assert offered(change("tool_addition", type="tool_definition", definition=CLOCK), tools=[]) == ["clock"]
    assert offered(tools=[CLOCK | {"defer_loading": True}, {"type": "tool_search_tool_bm25_20251119"}]) == ["clock"]
    described = FunctionTool("weather", 'Looks outside.\nExample input: {"city": "Bern"}', CITY, True)
    assert chat_of(tools=[WEATHER | {"input_examples": [{"city": "Bern"}], "strict": True}]).tools == [described]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"tool_choice": "auto", "parallel_tool_calls": True, "enable_thinking": None, "reasoning_effort": None}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "allowed_tools": None, "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "clock"}},
            {"tool_choice": "required", "allowed_tools": ["clock"], "parallel_tool_calls": False},
        ),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True, "max_reasoning_tokens": 9}),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {"enable_thinking": True, "reasoning_effort": "low", "max_reasoning_tokens": None},
        ),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}},
            {"enable_thinking": False, "reasoning_effort": "none"},
        ),
        (
            {"messages": [ASKED, turn("system", output_config={"effort": "low"})], "output_config": {"effort": "max"}},
            {"reasoning_effort": "low"},
        ),
    ],
)
def test_tool_choice_and_thinking(fields, expected):
    assert vars(chat_of(tools=[WEATHER, CLOCK], **fields)).items() >= expected.items()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": None}, "`max_tokens` is invalid: Field required"),
        ({"max_tokens": -1}, "`max_tokens` must be"),
        ({"temperature": -1}, "`temperature` must be"),
        ({"top_k": -2}, "`top_k` must be"),
        ({"stop_sequences": [""]}, "`stop_sequences` "),
        ({"container": "mine"}, "`container` is not supported"),
        ({"messages": []}, "`messages` "),
        ({"messages": [{"role": "assistant", "content": ""}]}, "`messages` "),
        ({"messages": [{"role": "user"}]}, "`messages.0` is invalid"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "`messages.0.role` "),
        ({"messages": [turn("user", {"type": "audio"})]}, "`messages.0.content.0` is invalid: Input tag 'audio'"),
        ({"messages": [turn("user", result([{"type": "audio"}]))]}, "`messages.0.content.0.tool_result.content.0` "),
        ({"messages": [turn("user", USE)]}, "`messages.0.content.0` is a tool_use block"),
        ({"messages": [ASKED, turn("assistant", USE)]}, "`messages` ends with `tool_use` blocks"),
        ({"messages": [ASKED, turn("assistant", {"type": "thinking", "thinking": "Hm"})]}, "ends with a `thinking`"),
        ({"messages": [turn("user", result([text("")] * MAX_BLOCKS))]}, f"more than {MAX_BLOCKS} content blocks"),
        ({"tools": [WEATHER, WEATHER]}, "`tools` has two tools called weather"),
        ({"tools": [{"name": "weather"}]}, "`tools.0.input_schema` "),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "`tools.0.type` "),
        ({"tools": [WEATHER | {"strict": True, "input_schema": {"$ref": "#/nowhere"}}]}, "`tools` "),
        ({"tool_choice": {"type": "any"}}, "`tool_choice` "),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, "`tool_choice.name` is not in `tools`"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "is a server tool"),
        ({"thinking": {"type": "enabled"}}, "`budget_tokens` must be given"),
        ({"output_format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}, "`output_format` "),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management.edits.0.type` "),
    ],
)
def test_a_bad_request_names_its_field(api, fields, message):
    for stream in (False, True):
        reply = api.post(stream=stream, **fields)
        error = reply.json()["error"]
        assert (reply.status_code, error["type"]) == (400, "invalid_request_error") and message in error["message"]
        assert reply.headers["request-id"]


def test_a_thread_is_refused_with_the_code_that_clients_go_on_from(api):
    reply = api.post(thread={"type": "create"})
    assert (reply.status_code, reply.json()["error"]["details"]["error_code"]) == (400, "thread_unsupported_request")


def test_other_errors_have_anthropics_types(api):
    replies = [
        api.post(model="other"),
        api.http.post("/v1/messages/count_tokens", json={"model": "other", "messages": [ASKED]}),
        api.http.post("/v1/messages/batches"),
        api.http.post("/v1/messages", headers={"x-api-key": "wrong"}),
        api.http.post("/v1/messages", content=b" " * 30_000_000),
    ]
    assert [(reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) for reply in replies] == [
        *[(404, "error", "not_found_error")] * 3,
        (401, "error", "authentication_error"),
        (413, "error", "request_too_large"),
    ]
    counted = api.http.get("/metrics").text.partition('_requests_ended_total{api="anthropic",outcome="unknown_model"}')
    assert float(counted[2].split()[0]) > 0


def test_pings_fill_the_silence_of_omitted_thinking(api, monkeypatch):
    monkeypatch.setattr("phalanx_router.api.anthropic.replies.KEEP_ALIVE_SECONDS", 0)
    reply = api.post(
        f"<think>{'hm' * 100}</think>Hi.", stream=True, thinking={"type": "adaptive", "display": "omitted"}
    )
    assert {"type": "ping"} in events_of(reply) and added_up(events_of(reply))["content"][1] == text("Hi.")


async def test_a_waiting_stream_gets_pings_and_then_an_error_event(tokenizer_directory, monkeypatch):
    monkeypatch.setattr("phalanx_router.engine.request.KEEP_ALIVE_SECONDS", 0.01)
    body = {"max_tokens": 5, "messages": [ASKED]}
    async with fake_router(tokenizer_directory, max_concurrent_requests=1) as router:
        router.shard.gate.clear()
        router.shard.poison = BOS
        async with router.http.stream("POST", "/v1/messages", json=body | {"stream": True}) as reply:
            pieces = reply.aiter_text()
            opening = await anext(pieces)
            refused = await router.http.post("/v1/messages", json=body)
            router.shard.gate.set()
            events = events_of(SimpleNamespace(text="".join([opening, *[each async for each in pieces]])))
    assert [each["type"] for each in (*events[:2], events[-1])] == ["message_start", "ping", "error"]
    assert events[-1]["error"]["type"] == "api_error"
    assert (refused.status_code, refused.json()["error"]["type"]) == (529, "overloaded_error")
    assert refused.headers["retry-after"] == "1"


async def test_sampling_and_the_adapter_reach_the_shards(tokenizer_directory):
    sampling = {"temperature": 0.5, "top_p": 0.25, "top_k": 7}
    async with fake_router(tokenizer_directory, adapters=["pirate"]) as router:
        body = {"model": "pirate", "max_tokens": 1, "messages": [ASKED], **sampling}
        assert (await router.http.post("/v1/messages", json=body)).json()["model"] == "pirate"
        admission = last_admission(router)
    assert admission.adapter == 1 and {name: getattr(admission.sampling, name) for name in sampling} == sampling
