import pytest

from tests.support.fake_shard import continuation, fake_router, last_admission
from tests.support.http import events_of

HELLO = [{"role": "user", "content": "Hello"}]


async def complete(router, **fields):
    return await router.http.post("/v1/completions", json={"prompt": "Q:", **fields})


async def chat(router, **fields):
    return await router.http.post("/v1/chat/completions", json={"messages": HELLO, **fields})


def last_prompt(router):
    admitted = last_admission(router)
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
        ({"guided_grammar": 'start: "a"', "guided_regex": "a"}, "guided_regex"),
        ({"guided_grammar": "start: missing"}, "guided_grammar"),
        ({"structured_outputs": {"grammar": "start: ("}}, "structured_outputs.grammar"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_the_parameter(router, fields, param):
    for stream in (False, True):
        response = await complete(router, stream=stream, **fields)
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


async def test_vllms_extensions_reach_the_shards(router):
    await complete(router, max_tokens=1, top_p=0, min_tokens=1)
    assert (last_admission(router).sampling.top_k, last_admission(router).sampling.min_tokens) == (1, 1)
    for field in ({"guided_grammar": 'start: "zebra"'}, {"structured_outputs": {"grammar": 'root ::= "zebra"'}}):
        (await complete(router, max_tokens=1, **field)).raise_for_status()
        assert "zebra" in last_admission(router).sampling.grammar


async def test_truncating_keeps_the_end_of_the_prompt(router):
    prompt = [5] * 2000 + [6]
    for fields, length in [
        ({"truncate_prompt_tokens": 3}, 3),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4}, 1020),
        ({"truncate_prompt_tokens": -1, "max_tokens": 0}, 1023),
    ]:
        assert (await complete(router, prompt=prompt, **fields)).json()["usage"]["prompt_tokens"] == length
        assert last_admission(router).token_ids[:length] == prompt[-length:]
    messages = [{"role": "user", "content": "z" * 2000}]
    assert (await chat(router, messages=messages, truncate_prompt_tokens=-1)).json()["usage"]["total_tokens"] == 1024
    refused = await complete(router, prompt=prompt, truncate_prompt_tokens=-1, max_tokens=1024)
    assert refused.json()["error"]["code"] == "context_length_exceeded"
