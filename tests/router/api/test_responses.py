import json
from types import SimpleNamespace

import httpx
import pytest

from tests.support.fake_shard import last_admission, scrape
from tests.support.scripted import scripted_server

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
ADD = {"type": "function", "name": "add", "parameters": NUMBERS}
RUN = {"type": "custom", "name": "run"}
FILES = {"type": "namespace", "name": "files", "description": "The disk.", "tools": [ADD, RUN]}
STORE_BYTES = 1 << 20  # for each key


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@pytest.fixture(scope="module")
def api():
    script = SimpleNamespace(text="")
    settings = {"api_key": ["one", "two"], "response_store_bytes": 2 * STORE_BYTES, "max_total_tokens": 4096}
    with (
        scripted_server(lambda prompt: script.text, **settings) as server,
        httpx.Client(base_url=f"{server.url}/v1", headers={"authorization": "Bearer one"}, timeout=60) as http,
    ):

        def post(says="Hi", key="one", path="/responses", **body):
            script.text = says
            return http.post(path, json={"input": "Hello", **body}, headers={"authorization": f"Bearer {key}"})

        def create(says="Hi", **body):
            reply = post(says, **body)
            assert reply.status_code == 200, reply.text
            return reply.json()

        yield SimpleNamespace(http=http, post=post, create=create, prompts=server.prompts)


def events_of(reply):
    assert reply.status_code == 200, reply.text
    blocks = [block.split("\n") for block in reply.text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def test_instructions_input_and_usage(api):
    response = api.create("<think>\nHm\n</think>\n\nHi", instructions="Be brief.", metadata={"a": "b"}, user="me")
    prompt = api.prompts[-1]
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>")
    assert [(item["type"], text_of(item)) for item in response["output"]] == [("reasoning", "Hm"), ("message", "Hi")]
    assert (response["status"], response["model"], response["metadata"]) == ("completed", "scripted", {"a": "b"})
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
    counted = api.create(path="/responses/input_tokens", instructions="Be brief.")
    assert counted == {"object": "response.input_tokens", "input_tokens": usage["input_tokens"]}


def test_a_stream_adds_up_to_the_whole_response(api):
    says = "\n".join(["<think>\nHm\n</think>\n\nOn it.", call("add", a=1), call("files__run", input='é "x"\n')])
    whole = api.create(says, tools=[ADD, FILES])["output"]
    assert [text_of(item) for item in whole] == ["Hm", "On it.", '{"a": 1}', 'é "x"\n']
    assert [(item["type"], item["name"], item.get("namespace")) for item in whole[2:]] == [
        ("function_call", "add", None),
        ("custom_tool_call", "run", "files"),
    ]
    events = events_of(api.post(says, tools=[ADD, FILES], stream=True))
    assert [event["type"] for event in (*events[:2], events[-1])] == [
        *("response.created", "response.in_progress", "response.completed")
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] and without_ids(done) == without_ids(whole)
    for index, item in enumerate(done):
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["item"]["id"] == item["id"] and {event["item_id"] for event in own[1:-1]} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == text_of(item)
    assert api.prompts[-1].count("The disk.") == 1


def test_every_way_to_send_a_history_gives_one_prompt(api):
    fields = {"tools": [ADD, FILES], "include": ["reasoning.encrypted_content"]}
    first = api.create(
        f"<think>\nHm\n</think>\n\n{call('files__add', a=1)}\n{call('files__run', input='ls')}", **fields
    )
    thought, *calls = output = first["output"]
    results = [{"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "42"} for each in calls]
    api.create(input=results, previous_response_id=first["id"], **fields)
    prompt = api.prompts[-1]
    assert all(part in prompt for part in ("Hm", call("files__add", a=1), call("files__run", input="ls"), "42"))
    for earlier in (
        output,
        [{"type": "item_reference", "id": output[0]["id"]}, *({"id": item["id"]} for item in calls)],
        [{"type": "reasoning", "content": None, "encrypted_content": thought["encrypted_content"]}, *calls],
        [{"type": "reasoning", "summary": [], "id": thought["id"]}, *calls],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "?"}, *calls],
    ):
        api.create(input=[{"role": "user", "content": "Hello"}, *earlier, *results], store=False, **fields)
        assert api.prompts[-1] == prompt


def test_instructions_are_not_inherited(api):
    api.create(previous_response_id=api.create("Ahoy", instructions="Be a pirate.")["id"])
    assert "Ahoy" in api.prompts[-1] and "pirate" not in api.prompts[-1]


def test_reasoning_options_and_a_continued_message_reach_the_prompt(api):
    earlier = api.create("<think>\nHm\n</think>\n\nHi")["id"]
    for context, is_kept in (("all_turns", True), ("current_turn", False)):
        api.create(previous_response_id=earlier, reasoning={"context": context, "effort": "none"})
        assert ("Hm" in api.prompts[-1]) == is_kept and api.prompts[-1].endswith("<think>\n\n</think>\n\n")
    begun = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good"}]
    assert text_of(api.create(" day", input=begun, continue_final_message=True)["output"][0]) == " day"
    assert api.prompts[-1].endswith("assistant\nGood")


def test_hosted_tools_are_left_out_and_named(api, caplog):
    caplog.set_level("INFO")
    tools = [{"type": "web_search"}, ADD, {"type": "mcp", "authorization": "secret"}]
    for stream in (False, True):
        reply = api.post(tools=tools, stream=stream)
        assert reply.headers["x-phalanx-ignored-tools"] == "web_search,mcp" and "secret" not in reply.text
        assert '"add"' in api.prompts[-1] and "web_search" not in api.prompts[-1]
    assert [record.ignored_tools for record in caplog.records if "hosted" in record.message] == ["web_search,mcp"] * 2
    assert "x-phalanx-ignored-tools" not in api.post(tools=[ADD]).headers


def is_allowed(api, says, **body):
    """The scripted model fails when the request's grammar forbids its answer."""
    reply = api.post(says, **body)
    assert reply.status_code in (200, 500), reply.text
    return reply.status_code == 200


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("required", ["add", "files__add", "files__run"]),
        ({"type": "function", "name": "add"}, ["add"]),
        ({"type": "function", "name": "add", "namespace": "files"}, ["files__add"]),
        ({"type": "custom", "name": "run"}, ["files__run"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [ADD, {"type": "web_search"}]}, ["text", "add"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [FILES]}, ["files__add", "files__run"]),
    ],
)
def test_tool_choice(api, choice, allowed):
    answers = {"text": "Hi", "add": call("add", a=1), "files__add": call("files__add", a=1)}
    answers["files__run"] = call("files__run", input="ls")
    body = {"tools": [ADD, FILES], "tool_choice": choice}
    assert [name for name, says in answers.items() if is_allowed(api, says, **body)] == allowed


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'^(say "[a-z]+"\n)+$'),
        ("regex", r'(say "[a-z]+"\n)+'),
        ("lark", 'start: line+\nline: "say \\"" WORD "\\"\\n"\n%import common.WORD'),
    ],
)
def test_a_custom_tools_grammar_is_enforced(api, syntax, definition):
    tools = [RUN | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]
    assert api.create(call("run", input='say "a"\n' * 2), tools=tools)["output"][0]["input"] == 'say "a"\n' * 2
    assert not is_allowed(api, call("run", input='say "a"\nbye'), tools=tools)


@pytest.mark.parametrize(("syntax", "definition"), [("regex", r"[.]\..+"), ("lark", 'start: ".." /.+/')])
def test_a_dot_in_a_custom_tools_grammar_matches_all_but_a_line_feed(api, syntax, definition):
    tools = [RUN | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}]
    texts = ("..é\r", "..a\n", "a.a", ".aa")
    assert [text for text in texts if is_allowed(api, call("run", input=text), tools=tools)] == ["..é\r"]


def test_a_lark_grammar_is_shown_and_enforced_or_else_refused(api):
    def tools(definition):
        return [RUN | {"format": {"type": "grammar", "syntax": "lark", "definition": definition}}]

    assert is_allowed(api, call("run", input="x"), tools=tools("start: /x/")) and "start: /x/" in api.prompts[-1]
    error = api.post(tools=tools("start: /x/ start?")).json()["error"]
    assert "the tool run, whose grammar cannot be enforced: the rule start is recursive" in error["message"]


def test_text_format(api):
    text = {"format": {"type": "json_schema", "name": "n", "schema": NUMBERS, "strict": True}}
    assert api.create('{"a": 1}', text=text)["text"]["format"] == text["format"]
    assert not is_allowed(api, '{"a": "1"}', text=text)
    assert is_allowed(api, call("add", a=1), text=text, tools=[ADD])
    assert not is_allowed(api, "Hi", text={"format": {"type": "json_object"}})
    assert "`guided_regex` cannot be combined with `text.format`" in api.post(text=text, guided_regex="a").text


def test_an_echoed_schema_is_strict_json(api):
    schema = {"default": float("inf")}
    tool, text = ADD | {"parameters": schema}, {"format": {"type": "json_schema", "schema": schema}}
    items = [{"type": "additional_tools", "tools": [tool | {"name": "more"}]}, {"role": "user", "content": "Hello"}]
    api.create("1")
    reply = api.http.post("/responses", content=json.dumps({"input": items, "tools": [tool], "text": text}))
    listed = api.http.get(f"/responses/{reply.json()['id']}/input_items")
    assert [each.text.count('"default":null') for each in (reply, listed)] == [2, 1]


def test_an_answer_that_is_cut_short_is_incomplete(api):
    last = events_of(api.post("Hello there", max_output_tokens=3, stream=True))[-1]
    [item] = last["response"]["output"]
    assert (last["type"], item["status"], text_of(item)) == ("response.incomplete", "incomplete", "Hel")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert api.create(max_output_tokens=10**6)["status"] == "completed"
    assert [text_of(item) for item in api.create("")["output"]] == [""]


@pytest.mark.parametrize("says", [call("add", a=123), call("run", input="rm 123")], ids=["function", "custom"])
def test_a_call_that_a_stop_or_the_model_breaks_off_is_incomplete(api, says):
    def status(says, **body):
        [item] = api.create(says, tools=[ADD, RUN], **body)["output"]
        return item["status"]

    assert status(says, stop="23") == status(says.partition("23")[0]) == "incomplete"
    assert status(says, stop="</tool_call>") == status(says) == "completed"


def test_logprobs_are_those_of_the_messages_tokens(api):
    output = api.create("<think>\nHm\n</think>\n\né <b", include=["message.output_text.logprobs"])["output"]
    assert bytes(byte for each in output[1]["content"][0]["logprobs"] for byte in each["bytes"]).decode() == "é <b"


def test_a_continued_message_is_one_text_in_later_prompts(api):
    last = api.create("Hello", max_output_tokens=3)
    for says in ("lo th", "ere"):
        last = api.create(says, input=[], previous_response_id=last["id"], continue_final_message=True)
    api.create(previous_response_id=last["id"])
    assert "assistant\nHello there<|im_end|>" in api.prompts[-1]


def test_overflow_and_truncation(api):
    turns = [{"role": role, "content": f"{n}{role} " * 100} for n in range(9) for role in ("user", "assistant")][:-1]
    history = [{"role": "developer", "content": "Rules."}, *turns]
    for stream in (False, True):
        reply = api.post(input=history, stream=stream)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", "input")
    api.create(input=history, truncation="auto")
    assert "Rules." in api.prompts[-1] and [n for n in range(9) if f"{n}user" in api.prompts[-1]] == [7, 8]
    api.create(input=[{"role": "user", "content": "x" * 2_000_000}, *turns[-2:]], truncation="auto", store=False)
    assert "8user" in api.prompts[-1] and "xx" not in api.prompts[-1]


def test_a_stored_response_is_read_listed_and_deleted(api):
    first = api.create("One")
    repeated = [{"role": "user", "content": text, "id": "same"} for text in ("a", "b")]
    second = events_of(api.post("Two", input=repeated, previous_response_id=first["id"], stream=True))[-1]["response"]
    path = f"/responses/{second['id']}"
    assert api.http.get(path).json() == second
    page = api.http.get(f"{path}/input_items", params={"order": "asc", "limit": 3}).json()
    rest = api.http.get(f"{path}/input_items", params={"order": "asc", "after": page["last_id"]}).json()
    assert [text_of(item) for item in page["data"] + rest["data"]] == ["Hello", "One", "a", "b"]
    assert (page["has_more"], rest["has_more"]) == (True, False)
    assert api.http.get(f"{path}/input_items").json()["first_id"] == rest["last_id"]
    for query in ("/input_items?limit=0", "/input_items?after=x", "?stream=true"):
        assert api.http.get(path + query).status_code == 400

    assert api.http.delete(f"/responses/{first['id']}").json()["deleted"]
    assert [api.http.request(verb, f"/responses/{first['id']}").status_code for verb in ("GET", "DELETE")] == [404] * 2
    for forgotten in (first, second, api.create(store=False)):
        reply = api.post(previous_response_id=forgotten["id"])
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "previous_response_not_found")


def test_a_key_neither_sees_nor_evicts_anothers_responses(api):
    mine = api.create()
    assert api.post(key="two", previous_response_id=mine["id"]).status_code == 400
    assert api.post(key="two", input=[{"id": mine["output"][0]["id"]}]).status_code == 404
    for verb, tail in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
        reply = api.http.request(verb, f"/responses/{mine['id']}{tail}", headers={"authorization": "Bearer two"})
        assert reply.status_code == 404
    theirs = [api.create(key="two", metadata={"a": "x" * (STORE_BYTES // 3)}) for _ in range(7)]
    assert "--response-store-bytes" in api.post(key="two", previous_response_id=theirs[0]["id"]).text
    assert api.create(key="two", metadata={"a": "x" * STORE_BYTES})["store"] is False
    assert api.create(key="two", previous_response_id=theirs[-1]["id"])["store"]
    assert api.create(previous_response_id=mine["id"])["store"]


def test_references_cannot_outgrow_the_payload_limit(api):
    large = {"type": "reasoning", "encrypted_content": "x" * 500_000}
    stored = api.create(input=[large, {"role": "user", "content": "Hello"}])
    [item, _] = api.http.get(f"/responses/{stored['id']}/input_items?order=asc").json()["data"]
    assert "--payload-limit" in api.post(input=[{"id": item["id"]}] * 9000).json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [7]}, "input.0"),
        ({"input": [{"type": []}]}, "input.0"),
        ({"input": [{"type": "web_search_call"}]}, "input.0"),
        ({"input": [{"role": "user"}]}, "input.0.content"),
        ({"input": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0"),
        ({"input": [{"type": "reasoning", "encrypted_content": "phalanx:/w=="}]}, "input.0.encrypted_content"),
        ({"input": [{"role": "user", "content": [{}] * 50_000}]}, "input"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools.0.name"),
        ({"tools": [{}]}, "tools.0.type"),
        ({"tools": [ADD, ADD]}, "tools"),
        ({"tools": [FILES | {"name": f"n{n}"} for n in range(300)]}, "tools"),
        ({"tools": [RUN | {"format": {"type": "grammar", "syntax": "regex", "definition": "("}}]}, "tools"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "wrong"}}}}, "text.format"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"n": 2}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_refusals_name_their_field(api, body, param):
    reply = api.post(stream=True, **body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text


async def test_a_failure_in_a_stream_is_told_and_counted(router):
    failed = ("phalanx_requests_ended_total", "responses", "failed")
    before = (await scrape(router)).get(failed, 0)
    await router.http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 1})
    router.shard.poison = router.shards[1].poison = last_admission(router).token_ids[0]
    *_, error, last = events_of(await router.http.post("/v1/responses", json={"input": "Hello", "stream": True}))
    assert (error["type"], error["code"], last["type"]) == ("error", "generation_failed", "response.failed")
    assert last["response"]["error"] == {"code": "server_error", "message": error["error"]["message"]}
    assert (await scrape(router))[failed] == before + 1
