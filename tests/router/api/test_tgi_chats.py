"""TGI's own additions to chats, and its route for Vertex AI."""

import asyncio

import pytest

from tests.support.fake_shard import eventually, last_admission

HELLO = [{"role": "user", "content": "the sky"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "negate")]


@pytest.mark.parametrize("content", ["the sky 🤗", "é</s> the <|start|>sky"])
async def test_chat_tokenize_shows_what_the_model_gets(router, content):
    body = {"model": "fake", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    reply = (await router.http.post("/chat_tokenize", json=body | {"model": "tgi"})).json()
    text, tokens = reply["templated_text"], reply["tokenize_response"]
    assert text == f"<s><|start|>user\n{content}</s><|start|>assistant\n"
    assert (await router.http.post("/v1/chat/completions", json=body)).is_success
    assert [token["id"] for token in tokens] == last_admission(router).token_ids[:-1]  # less the answer
    for token in tokens:
        assert token["text"] == text[token["start"] : token["stop"]]
        assert router.model.tokenizer.token_bytes(token["id"]) in token["text"].encode()
    refusal = await router.http.post("/chat_tokenize", json={"messages": []})
    assert (refusal.status_code, refusal.json()["error_type"]) == (422, "validation")


async def test_tool_prompt_and_a_bare_name(router):
    async def prompt(**fields):
        body = {"messages": HELLO, "tool_prompt": "Pick one.", **fields}
        return (await router.http.post("/chat_tokenize", json=body)).json()["templated_text"]

    assert "the sky\n---\nPick one.</s>" in await prompt(tools=TOOLS)
    assert "Pick" not in await prompt() + await prompt(tools=TOOLS, tool_choice="none")

    async def choose(choice):
        body = {"messages": HELLO, "tools": TOOLS, "tool_choice": choice, "max_tokens": 1}
        reply = await router.http.post("/v1/chat/completions", json=body)
        return last_admission(router).sampling.grammar if reply.is_success else reply.json()["error"]["message"]

    assert await choose("negate") == await choose({"function": {"name": "negate"}}) != await choose("add")
    assert "`tool_choice` names a function that is not in `tools`" in await choose("requird")


async def test_vertex_gives_a_text_for_each_instance(router):
    router.say("the sky")
    instances = [{"inputs": "a"}, {"messages": HELLO}, {"inputs": "a", "parameters": {"max_new_tokens": 1}}]
    reply = await router.http.post("/vertex", json={"instances": instances})
    assert reply.json() == {"predictions": ["the sky", "the sky", "the"]}
    assert last_admission(router).sampling.temperature == 1

    router.say(call := '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>')
    reply = await router.http.post("/vertex", json={"instances": [{"messages": HELLO, "tools": TOOLS}]})
    assert reply.json() == {"predictions": [call]}

    for bad in ([], [{}], [{"inputs": "a"}, {"inputs": ""}], [{"messages": HELLO, "n": 2}], [{"inputs": "a"}] * 5000):
        reply = await router.http.post("/vertex", json={"instances": bad})
        assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    await router.registry.drain()


async def test_a_disconnect_ends_every_instance(router):
    router.shard.last_step = len(router.shard.steps) + 10
    instances = [{"inputs": "a", "parameters": {"max_new_tokens": count}} for count in (1, 1000, 1000)]
    task = asyncio.create_task(router.http.post("/vertex", json={"instances": instances}))
    await eventually(lambda: not router.shard.gate.is_set())
    task.cancel()
    await eventually(lambda: not router.scheduler.has_work)
    await router.registry.drain()
