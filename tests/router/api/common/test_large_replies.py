"""Replies with many tokens and alternatives are made from arrays, and written in pieces."""

import gc
import json

import pytest

from phalanx_router.api.common.large_json import LongList, event_pieces, json_pieces
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import GenerationInput

PROMPT = [5 + index % 200 for index in range(900)]


@pytest.mark.parametrize("count", [0, 1, 16, 17, 100])
def test_pieces_add_up_to_the_json(count):
    def value(long, nested):
        rows = [{"a": index, "é": [None]} for index in range(count)]
        return {'k"': [1, {"rows": long(rows)}], "each": nested([{"x": long(rows)}, []][:count]), "empty": {}}

    lazy = value(lambda rows: LongList(lambda: rows), lambda items: LongList(lambda: items, is_nested=True))
    assert json.loads(b"".join(json_pieces(lazy))) == value(list, list)
    event = b"".join(event_pieces(lazy, "name")).decode("ascii")
    assert json.loads(event.removeprefix("event: name\ndata: ")) == value(list, list)


async def test_a_request_holds_no_object_for_each_token(router):
    async def objects_held(prompt, count):
        before = gc.collect(), len(gc.get_objects())
        with GenerationRequest("grpc", {}) as request:
            given = GenerationInput([prompt], max_new_tokens=count, top_logprobs=20, prompt_logprobs=True)
            await request.submit(router.model, given)
            await request.finish()
            router.shard.steps.clear(), router.shards[1].steps.clear(), gc.collect()
            assert len(request.choices[0].deltas[count - 1].token.alternatives) == 20
            return len(gc.get_objects()) - before[1]

    await objects_held(PROMPT[:2], 2)
    assert await objects_held(PROMPT[:700], 300) < 300


@pytest.mark.parametrize("stream", [False, True])
async def test_a_large_echo_is_whole_and_comes_in_chunks(router, stream):
    body = {"prompt": [PROMPT] * 6, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    reply = await router.http.post("/v1/completions", json=body)
    chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    choices = [choice for each in (chunks if stream else [reply.json()]) for choice in each["choices"]]
    assert "content-length" not in reply.headers and len(choices) == 6
    for choice in choices:
        assert [len(column) for column in choice["logprobs"].values()] == [901] * 4
        assert choice["logprobs"]["token_logprobs"][:3] == [None, -1, -2]
        assert len(choice["logprobs"]["top_logprobs"][-1]) >= 20
    small = await router.http.post("/v1/completions", json=body | {"prompt": "a", "stream": False})
    assert int(small.headers["content-length"]) == len(small.content)


async def test_a_grpc_reply_is_joined_from_pieces(router):
    reply = await router.client.generate(PROMPT, max_new_tokens=70, top_logprobs=3, prompt_logprobs=True)
    assert [token.id for token in reply.summary.prompt_tokens] == PROMPT
    assert (len(reply.tokens), reply.summary.usage.output_tokens) == (70, 70)
    assert {len(token.alternatives) for token in [*reply.tokens, *reply.summary.prompt_tokens[1:]]} == {3}
