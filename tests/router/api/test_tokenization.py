"""vLLM's /tokenize and /detokenize, and the offsets of tokens in a completion's text."""

import pytest

from tests.support.checkpoints import BOS, EOS, START, write_tokenizer
from tests.support.fake_shard import fake_router, last_admission

HELLO = [{"role": "user", "content": "the a"}]


@pytest.fixture
async def router(tmp_path):
    """Its tokenizer puts a start token and a space before every text."""
    async with fake_router(write_tokenizer(tmp_path, "sentencepiece")) as router:
        yield router


async def post(router, route, **body):
    return (await router.http.post(route, json=body)).json()


async def test_a_prompt_is_tokenized_and_detokenized(router):
    reply = await post(router, "/tokenize", model="fake", prompt="the é", return_token_strs=True)
    ids, labels = reply["tokens"], ["<s>", " the", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert reply == {"count": 5, "max_model_len": 1024, "tokens": ids, "token_strs": labels}
    assert [token["id"] for token in await post(router, "/tokenize", inputs="the é", prompt="ignored")] == ids
    assert (await post(router, "/tokenize", prompt="the é", add_special_tokens=False))["tokens"] == ids[1:]
    assert (await post(router, "/tokenize", prompt=""))["tokens"] == [BOS]
    assert (await post(router, "/tokenize", prompt="", add_special_tokens=False))["tokens"] == []
    assert await post(router, "/detokenize", tokens=[*ids[1:], EOS]) == {"prompt": "the é</s>"}
    assert await post(router, "/detokenize", tokens=[]) == {"prompt": ""}


async def test_a_chat_has_the_tokens_that_the_model_would_get(router):
    fields = {"messages": HELLO, "tools": [{"function": {"name": "add"}}]}
    await post(router, "/v1/chat/completions", **fields, max_tokens=1)
    admission = last_admission(router)
    for add_special_tokens in (False, True):  # the template has written the start token
        reply = await post(router, "/tokenize", **fields, add_special_tokens=add_special_tokens)
        assert reply["tokens"] == admission.token_ids[: admission.prompt_tokens]
    assert (await post(router, "/tokenize", **fields, add_generation_prompt=False))["tokens"][-1] == EOS


async def test_errors_are_those_of_the_bodys_protocol(router):
    for route, body, param in [
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"prompt": "b" * 200_000}, "prompt"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"messages": HELLO, "chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [router.model.info.vocab_size]}, "tokens"),
        ("/detokenize", {"tokens": [5] * 200_000}, "tokens"),
    ]:
        assert (await post(router, route, **body))["error"]["param"] == param
    assert (await post(router, "/tokenize", prompt="a", model="other"))["error"]["code"] == "model_not_found"
    assert (await post(router, "/tokenize"))["error_type"] == "validation"


async def test_offsets_point_into_the_text_that_is_returned(router):
    _, the, a = router.model.tokenizer.encode("the a")
    stray_byte = 3 + 0xA9
    router.shards[0].script = router.shards[1].script = [the, START, stray_byte, a, EOS]
    for fields, echo, offsets in [
        ({"prompt": "the</s> a"}, "the</s> a", [0, 0, 3, 7]),
        ({"prompt": [BOS, the, EOS, a]}, "<s> the</s> a", [0, 3, 7, 11]),
        ({"prompt": "the</s> a", "truncate_prompt_tokens": 2}, "</s> a", [0, 4]),
        ({"prompt": "the", "echo": False}, "", []),
    ]:
        [choice] = (await post(router, "/v1/completions", **{"echo": True, "logprobs": 0, **fields}))["choices"]
        assert choice["text"] == f"{echo} the\ufffd a"
        assert choice["logprobs"]["text_offset"] == offsets + [len(echo) + each for each in (0, 4, 4, 5, 7)]
