"""Chat Completions: what a body turns into, and how an answer's events are spelled."""

import json
from types import SimpleNamespace

import httpx
import pytest

from phalanx_router.api.common.http import parse
from phalanx_router.api.openai.bodies import ChatBody
from phalanx_router.chat.types import MAX_MESSAGES, Chat, ChatMessage, FunctionCall, FunctionTool
from tests.support.http import events_of
from tests.support.scripted import scripted_server

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD, NEGATE = ({"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("add", "negate"))
THOUGHT = "<think>\nSum é.\n</think>\n\n"
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def call(name, a):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": {a}}}}}\n</tool_call>'


def only(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def translated(**fields):
    return parse(ChatBody, json.dumps({"messages": HELLO, **fields}).encode()).chat()


@pytest.fixture(scope="module")
def api():
    def post(said="Hi.", route="/v1/chat/completions", **fields):
        script.said = said
        return http.post(route, json={"messages": HELLO, **fields})

    script = SimpleNamespace()
    with scripted_server(lambda prompt: script.said) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        yield SimpleNamespace(post=post, prompts=server.prompts)


def added_up(chunks):
    """As a client joins them: every string that comes again is appended."""
    message, calls = {}, {}
    for delta in (chunk["choices"][0]["delta"] for chunk in chunks):
        for piece in delta.pop("tool_calls", ()):
            known = calls.setdefault(piece["index"], {"id": "", "type": "", "function": {"name": "", "arguments": ""}})
            for key in ("id", "type"):
                known[key] += piece.get(key, "")
            for key, text in piece["function"].items():
                known["function"][key] += text
        for key, text in delta.items():
            message[key] = message.get(key, "") + text
    return message | ({"tool_calls": [calls[index] for index in range(len(calls))]} if calls else {})


@pytest.mark.parametrize(
    ("said", "fields", "content", "calls", "finish_reason"),
    [
        ("", {}, "", [], "stop"),
        (THOUGHT + "Three.", {}, "Three.", [], "stop"),
        (THOUGHT + "Three. Four.", {"stop": [" Four", "Sum"]}, "Three.", [], "stop"),
        (THOUGHT + call("add", 1), {}, None, [("add", '{"a": 1}')], "tool_calls"),
        (
            f"Wait.\n{call('add', 1)}\n{call('negate', 2)}",
            {},
            "Wait.",
            [("add", '{"a": 1}'), ("negate", '{"a": 2}')],
            "tool_calls",
        ),
        (call("negate", 2), {"tool_choice": only("required", NEGATE)}, None, [("negate", '{"a": 2}')], "tool_calls"),
    ],
    ids=["nothing", "reasoning", "a stop", "a call", "text and two calls", "allowed tools"],
)
def test_a_stream_adds_up_to_the_whole_reply(api, said, fields, content, calls, finish_reason):
    fields = {"tools": [ADD, NEGATE], "logprobs": True, **fields}
    reply = api.post(said, **fields).json()
    *chunks, last, done = events_of(api.post(said, **fields, stream=True, stream_options={"include_usage": True}))
    [choice], streamed = reply["choices"], added_up(chunks)
    whole, reasoning = choice["message"], "Sum é." if said.startswith(THOUGHT) else None

    ids = [each.pop("id") for message in (whole, streamed) for each in message.get("tool_calls", ())]
    assert all(ids) and len(set(ids)) == 2 * len(calls)
    assert streamed == whole | {"content": content or ""} and whole["content"] == content
    assert whole.get("reasoning_content") == whole.get("reasoning") == reasoning
    assert [tuple(each["function"].values()) for each in whole.get("tool_calls", ())] == calls

    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [finish_reason] and choice["finish_reason"] == finish_reason
    scored = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    entries = [entry for each in scored if each for entry in each["content"]]
    assert entries == choice["logprobs"]["content"]
    assert said.encode().startswith(bytes(byte for entry in entries for byte in entry["bytes"]))
    counts = [(u["completion_tokens"], u["completion_tokens_details"]) for u in (reply["usage"], last["usage"])]
    assert counts[0] == counts[1] and done == "[DONE]"
    assert bool(reasoning) <= counts[0][1]["reasoning_tokens"] < counts[0][0] * bool(reasoning) + 1


def test_a_call_that_is_cut_short_ends_for_length(api):
    said = call("add", 1234567890)
    length = api.post(said, tools=[ADD]).json()["usage"]["completion_tokens"]
    [choice] = api.post(said, tools=[ADD], max_tokens=length - 18).json()["choices"]
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert choice["finish_reason"] == "length" and '{"a": 1234567890'.startswith(arguments)


def test_each_choice_counts_its_own_calls(api):
    *chunks, _ = events_of(api.post(call("add", 1), tools=[ADD], n=2, stream=True))
    for index in range(2):
        [made] = added_up(chunk for chunk in chunks if chunk["choices"][0]["index"] == index)["tool_calls"]
        assert made["function"] == {"name": "add", "arguments": '{"a": 1}'}


def test_sagemakers_routes_make_calls_too(api):
    for route in ("/invocations", "/predictions/model"):
        [choice] = api.post(call("add", 1), route, tools=[ADD]).json()["choices"]
        assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("tool_calls", 1)


BLOCKS = [{"type": "thinking", "thinking": "Why.", "signature": "s"}, {"type": "redacted_thinking", "data": "x"}]
DETAILS = [{"type": "reasoning.text", "text": "Wh"}, {"type": "reasoning.text", "text": "y."}, {"data": "x"}]
SUMMARY = [{"type": "reasoning.summary", "summary": "Why."}]
SO = {"type": "text", "text": "So."}


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Why."},
        {"reasoning": "Why.", "reasoning_content": ""},
        {"thinking": "Why."},
        {"thinking_blocks": BLOCKS},
        {"reasoning_details": DETAILS + SUMMARY},
        {"reasoning_details": SUMMARY},
        {"content": [*BLOCKS, SO]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Why."}]}, SO]},
        {"content": [{"type": "reasoning", "reasoning": "Why."}, SO]},
        {"content": [{"type": "reasoning", "text": "Why."}, {"type": "refusal", "refusal": "So."}]},
        {"content": None, "refusal": "So.", "reasoning": "Why.", "function_call": None, "annotations": []},
        {"content": [*BLOCKS, SO], "reasoning_content": "Why.", "reasoning": "Why.", "thinking_blocks": BLOCKS},
    ],
)
def test_earlier_reasoning_is_kept_once_under_any_name(fields):
    [message] = translated(messages=[{"role": "assistant", "content": "So.", **fields}]).messages
    assert (message.reasoning, message.text) == ("Why.", "So.")


def test_a_reply_goes_back_into_the_prompt_as_the_model_wrote_it(api):
    said = THOUGHT + call("add", 1)
    message = api.post(said, tools=[ADD]).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Two"}
    api.post(messages=[*HELLO, message, result], tools=[ADD]).raise_for_status()
    assert api.prompts[-1].startswith(api.prompts[-2] + said) and "Two" in api.prompts[-1]


def test_a_history_and_its_tools_are_handed_over_as_given():
    made = [{"id": "1", "function": {"name": "add", "arguments": {"a": "é"}}}, {"function": {"name": "bare"}}]
    history = [
        {"role": "developer", "content": [SO | EPHEMERAL, SO], "name": "Ada"},
        {"role": "assistant", "tool_calls": made},
        {"role": "tool", "content": "", "tool_call_id": "1"},
    ]
    tools = [{"function": {"name": "bare", **EPHEMERAL}}, {"function": ADD["function"] | {"strict": True}, **EPHEMERAL}]
    chat = translated(messages=history, tools=tools)
    assert chat.messages == [
        ChatMessage("developer", ["So.", "So."], tool_calls=[], name="Ada"),
        ChatMessage("assistant", tool_calls=[FunctionCall("1", "add", '{"a": "é"}'), FunctionCall("", "bare", "{}")]),
        ChatMessage("tool", tool_calls=[], tool_call_id="1"),
    ]
    assert chat.tools == [FunctionTool("bare"), FunctionTool("add", parameters=SCHEMA, strict=True)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking_token_budget": -1}, {}),
        ({"thinking_token_budget": 0}, {"max_reasoning_tokens": 0}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"chat_template_kwargs": {"mood": 1}}, {"template_arguments": {"mood": 1}}),
        ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "add"}}},
            {"tool_choice": "required", "allowed_tools": ["add"], "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": only("auto", ADD, {"function": {"name": "negate"}}), "parallel_tool_calls": False},
            {"allowed_tools": ["add", "negate"], "parallel_tool_calls": False},
        ),
    ],
)
def test_each_field_sets_its_own_part_of_the_chat(fields, expected):
    assert translated(**fields) == Chat([ChatMessage("user", "Hello", tool_calls=[])], [], **expected)


def test_thinking_is_switched_off_or_capped(api):
    for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        api.post(**fields).raise_for_status()
        assert api.prompts[-1].endswith("</think>\n\n")
    said = f"<think>\n{'z' * 100}\n</think>\n\nDone."
    message = api.post(said, thinking_token_budget=20).json()["choices"][0]["message"]
    assert 0 < len(message["reasoning"]) <= 20 and message["content"] == "Done."


def test_a_final_message_is_continued(api):
    messages = [*HELLO, {"role": "assistant", "content": "One, tw"}]
    reply = api.post("o.", messages=messages, continue_final_message=True, add_generation_prompt=False).json()
    assert reply["choices"][0]["message"]["content"] == "o." and api.prompts[-1].endswith("One, tw")


@pytest.mark.parametrize("flag", ["prefix", "partial"])
def test_a_final_message_can_itself_ask_to_be_continued(flag):
    messages = [*HELLO, {"role": "assistant", "content": "One, tw", flag: True}]
    assert translated(messages=messages).continue_final_message
    assert not translated(messages=[*messages, *HELLO]).continue_final_message


def test_hints_change_nothing(api):
    hints = {
        "user": "u",
        "safety_identifier": "u",
        "metadata": {"a": "b"},
        "store": True,
        "service_tier": "flex",
        "stream_options": {"include_obfuscation": True},
        "prediction": {"type": "content", "content": "Bye."},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "explicit"},
        "modalities": ["text"],
        "verbosity": "medium",
        **EPHEMERAL,
    }
    plain, hinted = (api.post(**fields).json()["choices"] for fields in ({}, hints))
    assert plain == hinted and api.prompts[-1] == api.prompts[-2]


def assistant(**fields):
    return {"messages": [*HELLO, {"role": "assistant", **fields}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "user", "content": BLOCKS}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0"),
        (assistant(function_call={"name": "add", "arguments": "{}"}), "messages.1.function_call"),
        (assistant(reasoning_details=[{}] * (MAX_MESSAGES + 1)), "messages"),
        (assistant(content=[{"type": "thinking", "thinking": [SO] * MAX_MESSAGES}]), "messages"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"tools": [ADD, ADD]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": only("auto", NEGATE)}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": only("always", ADD)}, "tool_choice.allowed_tools.mode"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"modalities": ["text", "audio"]}, "modalities.1"),
        ({"verbosity": "low"}, "verbosity"),
        ({"web_search_options": {}}, "web_search_options"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_parameter(api, fields, param):
    for stream in (False, True):
        response = api.post(stream=stream, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
