import asyncio
import json
import socket

import grpc
import pytest

from phalanx.internal import jetstream_pb2 as pb
from phalanx_router.telemetry import metrics
from tests.support.checkpoints import BOS, EOS, TOKENIZER_SIZE, write_tokenizer
from tests.support.fake_shard import continuation, eventually, fake_router, last_admission, scrape

TEXT, TOKENS = {"text_content": {"text": "sky"}}, {"token_content": {"token_ids": [5, 6]}}


def decode(router, **fields):
    path = "/jetstream_proto.Orchestrator/Decode"
    stub = router.channel.unary_stream(path, pb.DecodeRequest.SerializeToString, pb.DecodeResponse.FromString)
    return stub(pb.DecodeRequest(**{"max_tokens": 3} | fields))


async def messages(router, **fields):
    responses = [response.stream_content.samples async for response in decode(router, **fields)]
    return [[(sample.text, list(sample.token_ids)) for sample in samples] for samples in responses]


async def chunks(router, **body):
    async with router.http.stream("POST", "/v1/generate", json=body) as reply:
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream")
        return [chunk.decode() async for chunk in reply.aiter_raw()]


async def test_tokens_get_only_tokens_and_the_limit_an_empty_message(router):
    expected = [[("", [token])] for token in continuation([5, 6], 100)]
    assert await messages(router, **TOKENS, max_tokens=100) == [*expected, [("", [])]]


async def test_text_gets_whole_characters_and_the_end_token_has_none(router):
    router.say("the sky is 🤗")
    texts, ids = zip(*(sample for [sample] in await messages(router, **TEXT, max_tokens=50)), strict=True)
    assert "".join(texts) == "the sky is 🤗" and texts[-1] == ""
    assert list(ids) == [[token] for token in router.shard.script] and ids[-1] == [EOS]


async def test_every_message_has_every_sample_though_they_start_apart(tokenizer_directory):
    async with fake_router(tokenizer_directory, max_batch_size=2) as router:
        samples = list(zip(*await messages(router, **TOKENS, num_samples=3), strict=True))
        assert [[token for _, ids in sample for token in ids] for sample in samples] == [continuation([5, 6], 3)] * 3
        assert last_admission(router).sampling.temperature == 1


async def test_start_tokens_and_adapters(tmp_path):
    async with fake_router(write_tokenizer(tmp_path, style="sentencepiece"), adapters=["a", "b"]) as router:
        for ids, has_bos, expected in (([5], False, [BOS, 5]), ([BOS, 5], False, [BOS, 5]), ([5], True, [5])):
            await messages(router, token_content={"token_ids": ids}, has_bos=has_bos, lora_adapter_id="b")
            admission = last_admission(router)
            assert admission.token_ids[: admission.prompt_tokens] == expected
            assert (admission.adapter, admission.sampling.temperature) == (2, 0)


async def test_bad_requests_name_their_field_and_harm_nobody(router):
    healthy = asyncio.create_task(router.client.generate([5], max_new_tokens=300))
    for fields, name in [
        ({}, "text_content"),
        ({"text_content": {}}, "text_content"),
        *(({"token_content": {"token_ids": ids}}, "token_content") for ids in ([], [-1], [TOKENIZER_SIZE], [5] * 2000)),
        *((TEXT | {"max_tokens": count}, "max_tokens") for count in (0, -1, 1024)),
        *((TEXT | {"num_samples": count}, "num_samples") for count in (-1, 1_000_000)),
        (TEXT | {"lora_adapter_id": "other"}, "lora_adapter_id"),
        (TEXT | {"session_cache": "/history"}, "session_cache"),
        (TEXT | {"priority": 101}, "priority"),
    ]:
        with pytest.raises(grpc.RpcError, match=f'(?s)INVALID_ARGUMENT.*details = "`{name}` '):
            await messages(router, **fields)
    for body, place in [
        (TEXT, ["max_tokens"]),
        (TEXT | {"max_tokens": 2**31}, ["max_tokens"]),
        (TEXT | {"max_tokens": 1, "temperature": 0}, ["temperature"]),
        (TEXT | TOKENS | {"max_tokens": 1}, ["text_content"]),
        ({"token_content": {"token_ids": [2**31]}, "max_tokens": 1}, ["token_content", "token_ids", "0"]),
        ({"text_content": {"text": "\ud83d"}, "max_tokens": 1}, []),
    ]:
        reply = await router.http.post("/v1/generate", content=json.dumps(body))
        assert (reply.status_code, reply.json()["detail"][0]["loc"]) == (422, ["body", *place])
    assert [token.id for token in (await healthy).tokens] == continuation([5], 300)


async def test_http_has_one_indented_object_in_each_chunk(router):
    router.shard.script = [token] = router.model.tokenizer.encode("a")
    sent = await chunks(router, **TEXT, token_content=None, metadata={"start_time": 1.5}, max_tokens=10)
    samples = [{"text": "a", "tokenIds": [token]}] * 10 + [{}]
    assert sent == [json.dumps({"streamContent": {"samples": [sample]}}, indent=2) for sample in samples]


async def test_a_failure_ends_the_stream_visibly(router):
    router.shard.poison = 5
    [chunk] = await chunks(router, **TOKENS, max_tokens=3)
    assert "not finite" in json.loads(chunk)["detail"]
    with pytest.raises(grpc.RpcError, match="INTERNAL"):
        await messages(router, **TOKENS)


async def test_keep_alives_start_with_the_first_token_and_leaving_frees_the_request(router, monkeypatch):
    monkeypatch.setattr("phalanx_router.engine.request.KEEP_ALIVE_SECONDS", 0.005)
    router.shard.last_step = len(router.shard.steps) + 2
    running = decode(router, **TOKENS)
    assert (await running.read()).stream_content.samples[0].token_ids
    waiting = decode(router, **TOKENS)
    for _ in range(10):
        assert list((await running.read()).stream_content.samples) == [pb.DecodeResponse.Sample()]
    running.cancel()
    await eventually(lambda: len(router.scheduler.running) + len(router.scheduler.waiting) == 1)
    router.shard.gate.set()
    assert (await waiting.read()).stream_content.samples[0].token_ids


async def test_health_overload_and_metrics(tokenizer_directory):
    async with fake_router(tokenizer_directory, num_blocks=54, max_concurrent_requests=1, max_batch_size=4) as router:

        async def health():
            reply = await router.channel.unary_unary("/jetstream_proto.Orchestrator/HealthCheck")(b"")
            return pb.HealthCheckResponse.FromString(reply).is_live, (await router.http.get("/v1/health")).json()

        host, before = socket.gethostname(), await scrape(router)
        router.shard.gate.clear()
        task = asyncio.create_task(messages(router, **TOKENS))
        await eventually(lambda: router.scheduler.running)
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            await messages(router, **TEXT)
        assert (await router.http.post("/v1/generate", json=TEXT | {"max_tokens": 1})).status_code == 429
        metrics.START_SECONDS.set(1.5)
        during = await scrape(router)
        assert during["jetstream_slots_used_percentage", host, "0"] == 0.25
        assert during["kv_cache_utilization_perc", host] == pytest.approx(100 / router.scheduler.pool.capacity)
        assert during["jetstream_model_load_time", host] == 1.5
        router.shard.gate.set()
        await task
        assert await health() == (True, {"is_live": "True"})
        await router.registry.drain()
        assert await health() == (False, {"is_live": "False"})

        after = await scrape(router)
        timed = ["queue_duration", "wait_time_per_request", "time_to_first_token", "time_per_request"]
        timed += ["time_per_output_token", "time_per_prefill_token"]
        expected = {(f"jetstream_{name}_count", host): 1 for name in timed} | {
            ("jetstream_request_success_count_total", host): 1,
            ("jetstream_request_input_length_sum", host): 2,
            ("jetstream_request_output_length_sum", host): 3,
            ("jetstream_prefill_backlog_size", host): 0,
            ("num_requests_waiting", host): 0,
            ("phalanx_requests_ended_total", "jetstream", "overloaded"): 2,
        }
        assert {key: after[key] - before.get(key, 0) for key in expected} == expected
