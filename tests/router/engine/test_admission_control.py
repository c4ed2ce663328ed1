"""The bounds on waiting, and the order in which waiting requests start."""

import asyncio
from unittest.mock import Mock

import grpc
import pytest

from phalanx import AsyncClient, PhalanxError
from phalanx.v1 import generation_pb2 as pb
from phalanx.v1.generation_pb2_grpc import TextGenerationStub
from phalanx_router.api.common.exchange import Exchange
from phalanx_router.engine.request import STALL_SECONDS, GenerationRequest
from phalanx_router.engine.types import GenerationInput
from phalanx_router.scheduling.queue import Queue
from phalanx_router.scheduling.sequence import Sequence
from tests.support.fake_shard import continuation, eventually, fake_router, ids_of, start


async def hold(router):
    """Stop the shards in the middle of a request's first step."""
    router.shard.gate.clear()
    task = start(router, [4], 1)
    await eventually(lambda: router.scheduler.running)
    return task


def first_tokens(router):
    return [admitted.token_ids[0] for step in router.shard.steps[2:] for admitted in step.admitted]


async def test_queued_tokens_are_bounded_and_refusals_say_when_to_retry(tokenizer_directory):
    async with fake_router(tokenizer_directory, max_queued_tokens=100) as router:
        tasks = [await hold(router), start(router, [5] * 150, 1)]
        await eventually(lambda: router.scheduler.waiting)
        reply = await router.http.post("/v1/completions", json={"prompt": [6]})
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert "--max-queued-tokens" in reply.text
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await TextGenerationStub(router.channel).Generate(pb.GenerateRequest(text="a"))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert caught.value.trailing_metadata()["retry-after"] == "1"
        router.shard.gate.set()
        await asyncio.gather(*tasks)
        assert not router.scheduler.waiting.tokens.total()


async def test_waiting_time_is_bounded_and_running_time_is_not(tokenizer_directory):
    async with fake_router(tokenizer_directory, max_queue_time=0.3) as router:
        running = await hold(router)
        reply = await router.http.post("/generate", json={"inputs": "a"})
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert "--max-queue-time" in reply.text and not router.scheduler.waiting
        router.shard.gate.set()
        assert ids_of(await running) == continuation([4], 1)


async def test_lower_priorities_go_first_on_every_api(tokenizer_directory):
    async with fake_router(tokenizer_directory, max_batch_size=1) as router:
        tasks = [await hold(router)]
        [letter] = router.model.tokenizer.encode("x")
        for request in (
            router.client.generate([10], max_new_tokens=1, priority=1),
            router.client.generate([11], max_new_tokens=1),
            router.http.post("/v1/completions", json={"prompt": [12], "max_tokens": 1, "priority": -1}),
            router.http.post("/generate", json={"inputs": "x", "parameters": {"max_new_tokens": 1, "priority": -2}}),
        ):
            tasks.append(asyncio.create_task(request))
            await eventually(lambda: len(router.scheduler.waiting) == len(tasks) - 1)
        router.shard.gate.set()
        await asyncio.gather(*tasks)
        assert first_tokens(router) == [letter, 12, 11, 10]
        with pytest.raises(PhalanxError, match="`priority` must be from -100 to 100"):
            await start(router, [5], 1, priority=101)


def test_a_low_priority_is_passed_only_so_often():
    queue, patient = Queue(), Sequence([1], 2, priority=2)
    for arrival, sequence in enumerate([patient, *(Sequence([1], 2, priority=-1) for _ in range(2000))]):
        sequence.arrive(arrival)
        queue.add(sequence)
    assert list(queue.in_turn([])).index(patient) == 3 * 256 - 1


async def test_a_key_gets_its_share_of_the_permits_and_the_turns(tokenizer_directory):
    settings = {"api_key": ["greedy", "modest"], "max_concurrent_requests": 10, "max_batch_size": 2}
    async with fake_router(tokenizer_directory, **settings) as router:
        tasks = [await hold(router), *(start(router, [5], 3, priority=-100) for _ in range(7))]
        await eventually(lambda: len(router.scheduler.waiting) == 7)
        with pytest.raises(PhalanxError, match="RESOURCE_EXHAUSTED: this API key is at its share"):
            await start(router, [5], 1)
        async with AsyncClient(router.address, api_key="modest") as modest:
            tasks.append(asyncio.create_task(modest.generate([6], max_new_tokens=3)))
            await eventually(lambda: len(router.scheduler.waiting) == 8)
            router.shard.gate.set()
            await asyncio.gather(*tasks)
        assert 6 in first_tokens(router)[:2]


@pytest.mark.parametrize(("limit", "value"), [("STALL_SECONDS", 0.1), ("MAX_UNREAD_TOKENS", 10)])
async def test_a_reader_that_stalls_is_cancelled_and_holds_nobody_up(router, monkeypatch, limit, value):
    monkeypatch.setattr("phalanx_router.engine.request.KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(f"phalanx_router.engine.request.{limit}", value)

    async def stall():
        with GenerationRequest("grpc", {}) as stalled:
            await stalled.submit(router.model, GenerationInput([[5]]))
            async for _ in stalled.stream(asyncio.Event().wait):
                await asyncio.Event().wait()

    task = asyncio.create_task(stall())
    assert ids_of(await start(router, [6], 20)) == continuation([6], 20)
    await eventually(task.cancelled)
    await router.registry.drain()


@pytest.mark.parametrize("echo", [False, True])
async def test_a_reader_is_not_blamed_for_the_routers_slow_writing(router, monkeypatch, echo):
    """Each piece of the reply takes a second on the request's clock, which is read after each."""
    clock, requests, send = Mock(monotonic=Mock(return_value=0)), [], Exchange.write
    monkeypatch.setattr("phalanx_router.engine.request.time", clock)
    monkeypatch.setattr("phalanx_router.engine.request.MAX_UNREAD_TOKENS", -1)
    monkeypatch.setattr("phalanx_router.api.common.large_json._SLICE_SECONDS", -1)

    async def write(exchange, events):
        requests.append(request := exchange.request)
        clock.monotonic.return_value += 1
        request._stream_timer.cancel()
        request._tend_stream(asyncio.current_task())
        await send(exchange, events)

    monkeypatch.setattr(Exchange, "write", write)
    body = {"prompt": [5] * 400, "max_tokens": 2, "logprobs": 1, "echo": echo, "stream": True}
    assert (await router.http.post("/v1/completions", json=body)).text.endswith("[DONE]\n\n")
    assert not echo or len(requests) > STALL_SECONDS


async def test_a_body_that_never_ends_is_refused(router, monkeypatch):
    monkeypatch.setattr("phalanx_router.api.common.http.RECEIVE_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", router.ports["port"])
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
    assert b" 400 " in await reader.readuntil(b"did not arrive")
    writer.close()
