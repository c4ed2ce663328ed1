import json

import pytest

from tests.support.checkpoints import TEMPLATE, write_tokenizer
from tests.support.fake_shard import continuation, fake_router
from tests.support.http import events_of

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]


async def complete(router, **fields):
    return await router.http.post("/v1/completions", json={"prompt": "Q:", **fields})


async def chat(router, **fields):
    return await router.http.post("/v1/chat/completions", json={"messages": HELLO, **fields})


def last_prompt(router):
    admitted = [admission for step in router.shard.steps for admission in step.admitted][-1]
    return router.model.tokenizer.decode(admitted.token_ids[: admitted.prompt_tokens])


async def test_lists_of_prompts_with_n_choices_each(router):
    prompts = [[5, 6], [7]]
    reply = (await complete(router, prompt=prompts, n=2, max_tokens=3)).json()
    texts = [router.model.tokenizer.decode(continuation(prompt, 3)) for prompt in prompts for _ in range(2)]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(texts))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 12)
    assert len((await complete(router, prompt=["a", "b"], best_of=2)).json()["choices"]) == 2


async def test_echo_with_no_new_tokens_scores_the_prompt(router):
    [choice] = (await complete(router, prompt="Qé:", echo=True, logprobs=0, max_tokens=0)).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("Qé:", "length")
    assert choice["logprobs"]["tokens"] == ["Q", "bytes:\\xc3", "bytes:\\xa9", ":"]
    assert choice["logprobs"]["token_logprobs"] == [None, -1, -2, -3]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2]


async def test_a_stream_drops_the_stop_text_and_ends_with_usage(router):
    router.say("the sky is blue")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, usage, done = events_of(
        await complete(router, stop="ky i", stream=True, stream_options=options, echo=True)
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Q:the s"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, len(chunks) + 1))
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], len(chunks), "[DONE]")


async def test_chat_with_parts_and_logprobs(router):
    router.say("é!")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b</s>"}]
    [choice] = (await chat(router, messages=[{"role": "developer", "content": parts}], logprobs=True)).json()["choices"]
    assert last_prompt(router) == "<s><|start|>system\na\nb</s></s><|start|>assistant\n"
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": "é!"}, "stop")
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]).decode() == "é!"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 1023}, "max_tokens"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt"),
        ({"prompt": ["a"] * 129}, "prompt"),
        ({"n": 1_000_000}, "n"),
        ({"n": 2, "best_of": 1}, "best_of"),
        ({"seed": 2**64}, "seed"),
        ({"top_k": 0.01}, "top_k"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"stop": ""}, "stop"),
        ({"suffix": "x"}, "suffix"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO, "max_completion_tokens": -1}, "max_completion_tokens"),
        ({"messages": HELLO, "top_logprobs": 1}, "top_logprobs"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_the_parameter(router, fields, param):
    for stream in (False, True):
        response = await (chat if "messages" in fields else complete)(router, stream=stream, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


async def test_nulls_are_unset(router):
    assert (await complete(router, stop=None, suffix=None, seed=-1, top_k=-1)).json()["usage"][
        "completion_tokens"
    ] == 16


async def test_model_names(tokenizer_directory):
    async with fake_router(tokenizer_directory, served_model_name="first, second") as router:
        assert [card["id"] for card in (await router.http.get("/v1/models")).json()["data"]] == ["first"]
        for name in ("first", "second", "fake", "tgi"):
            assert (await complete(router, model=name)).json()["model"] == "first"
        response = await complete(router, model="third")
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")


@pytest.mark.parametrize(
    "answer",
    ['<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>', '[TOOL_CALLS]add[ARGS]{"a": 1}'],
)
async def test_reasoning_and_a_free_tool_call_with_special_markers(tmp_path, answer):
    template = "{% if tools %}{{ tools[0].function.name }}{% endif %}{{ mood }}{# <think> #}" + TEMPLATE
    write_tokenizer(tmp_path, template=template, more_specials=["<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"])
    async with fake_router(tmp_path) as router:
        router.say(f"<think>\nSum.\n</think>\n\n{answer}")
        [choice] = (await chat(router, tools=TOOLS, chat_template_kwargs={"mood": "!"})).json()["choices"]
        assert last_prompt(router).startswith("add!<s>")
        message, function = choice["message"], {"name": "add", "arguments": '{"a": 1}'}
        assert (message["content"], message["reasoning_content"], choice["finish_reason"]) == (
            None,
            "Sum.",
            "tool_calls",
        )
        assert [call["function"] for call in message["tool_calls"]] == [function]

        deltas = [
            chunk["choices"][0]["delta"] for chunk in events_of(await chat(router, tools=TOOLS, stream=True))[:-1]
        ]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Sum."
        assert [(c["index"], c["function"]) for delta in deltas for c in delta.get("tool_calls", [])] == [(0, function)]

        [choice] = (await chat(router, tools=TOOLS, tool_choice="none")).json()["choices"]
        assert ("tool_calls" in choice["message"], last_prompt(router)[:3]) == (False, "<s>")


async def test_a_template_without_tools_gets_them_as_text(router):
    router.say("2")
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    await chat(router, messages=history, tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in last_prompt(router)
    assert '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>' in last_prompt(router)
    assert "user\n<tool_response>2</tool_response>" in last_prompt(router)
