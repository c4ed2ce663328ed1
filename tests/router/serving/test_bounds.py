"""The bounds on what callers can pile up: bytes that are arriving, connections, and unread replies."""

import asyncio
import json
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter

import grpc
import pytest

from phalanx import PhalanxError
from phalanx.v1 import generation_pb2 as pb
from phalanx_router.api.common import byte_budget, pacing
from phalanx_router.api.common.byte_budget import ByteClaim, StrictByteBudget
from phalanx_router.serving import grpc_bounds, grpc_connections, http_connections
from phalanx_router.serving.http_connections import Phase
from tests.support.fake_shard import eventually, fake_router
from tests.support.slow_callers import RawGrpcCall, closed, connect, post, status_of

MB = 1 << 20
SMALL = {"prompt": [5], "max_tokens": 1}
LIVEZ = b"GET /livez HTTP/1.1\r\nhost: a\r\n\r\n"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(http_connections, "_SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(grpc_connections, "_SWEEP_SECONDS", 0.02)
    monkeypatch.setitem(http_connections._GRACE_SECONDS, Phase.RECEIVING, 0.25)


@pytest.fixture
async def send():
    """Sends bytes on a new connection, which stays open until the test ends."""
    writers = []

    async def send(router, content=b"", port="port", **options):
        reader, writer = await connect(router.ports[port], **options)
        writer.write(content)
        writers.append(writer)
        return reader

    send.writers = writers
    yield send
    for writer in writers:
        writer.transport.abort()


def count_done(tasks):
    return sum(task.done() for task in tasks)


def test_slow_callers_are_evicted_first_then_large_newcomers_and_never_small_ones(monkeypatch):
    budget, evicted = StrictByteBudget(2 * MB), []

    def claim(name, size):
        budget.resize(ByteClaim(lambda: evicted.append(name)), size)

    for name, size in [("largest", 9 * MB), ("a", MB), ("b", MB), ("late", MB)]:
        claim(name, size)
    assert evicted == ["late"]
    claim("small", 100)
    assert evicted == ["late", "largest"]
    monkeypatch.setattr(byte_budget, "OVERDUE_SECONDS", -1)
    claim("prompt", MB - 1)
    assert evicted == ["late", "largest", "a"] and budget.total == 2 * MB + 99


async def test_unfinished_uploads_are_bounded_and_let_others_through(tokenizer_directory, send, monkeypatch, caplog):
    async with fake_router(tokenizer_directory, max_receiving_bytes=2 * MB) as router:
        readers = [await send(router, post("/v1/completions", b" " * MB, missing=1)) for _ in range(12)]
        statuses = [asyncio.create_task(status_of(reader)) for reader in readers]
        await eventually(lambda: count_done(statuses) >= 9)
        assert {task.result() for task in statuses if task.done()} == {429}
        assert (await router.http.post("/v1/completions", json=SMALL)).is_success
        monkeypatch.setattr(byte_budget, "OVERDUE_SECONDS", 0.3)
        await asyncio.sleep(0.3)
        assert (await router.http.post("/v1/completions", content=json.dumps(SMALL) + " " * (MB // 2))).is_success
        assert caplog.text.count("(--max-receiving-bytes), and refuses") == 1


async def test_unfinished_grpc_messages_are_bounded_and_let_small_ones_through(tokenizer_directory):
    async with fake_router(tokenizer_directory, payload_limit=MB, max_receiving_bytes=2 * MB) as router:

        async def upload():
            await (call := await RawGrpcCall.open(router.ports["grpc_port"])).upload(bytes(MB - 1), missing=1)
            return await call.ending()

        endings = [asyncio.create_task(upload()) for _ in range(12)]
        await eventually(lambda: count_done(endings) == 9)
        assert all(b"--max-receiving-bytes" in task.result() for task in endings if task.done())
        assert len((await router.client.generate([5], max_new_tokens=2)).tokens) == 2
        assert await router.is_healthy()
        for task in endings:
            task.cancel()


async def test_a_grpc_message_that_never_ends_or_never_comes_is_refused(router, monkeypatch):
    with pytest.raises(grpc.aio.AioRpcError, match="`request` is missing"):
        await router.channel.stream_unary("/phalanx.v1.TextGeneration/Generate")(iter(()))
    monkeypatch.setattr(grpc_bounds, "RECEIVE_SECONDS", 0.05)
    await (call := await RawGrpcCall.open(router.ports["grpc_port"])).upload(b"a", missing=1)
    assert b"did not arrive" in await call.ending()
    call.close()


async def test_open_request_streams_are_bounded(router, monkeypatch):
    monkeypatch.setattr(grpc_bounds, "MAX_REQUEST_STREAMS", 2)
    calls = [router.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")() for _ in range(5)]
    codes = [asyncio.create_task(call.code()) for call in calls]
    await eventually(lambda: count_done(codes) == 3)
    for call in calls:
        if not call.done():
            await call.done_writing()
    assert Counter(await asyncio.gather(*codes)) == {grpc.StatusCode.RESOURCE_EXHAUSTED: 3, grpc.StatusCode.OK: 2}


@pytest.mark.parametrize(
    ("path", "key", "status", "words"),
    [("/generate", "k", 413, "--payload-limit"), ("/generate", "x", 401, "API key"), ("/nothing", "k", 404, "Found")],
)
async def test_urllib_can_read_the_refusal_of_40_megabytes(tokenizer_directory, path, key, status, words):
    async with fake_router(tokenizer_directory, api_key=["k"]) as router:
        request = urllib.request.Request(f"{router.http.base_url}{path}", bytes(40 * MB), {"x-api-key": key})
        with pytest.raises(urllib.error.HTTPError) as caught:
            await asyncio.to_thread(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, request)
        assert caught.value.code == status and words in (await asyncio.to_thread(caught.value.read)).decode()


async def test_a_large_request_is_refused_before_it_is_sent(router, send):
    reader = await send(router, post("/generate", b"", missing=40 * MB, headers="expect: 100-continue\r\n"))
    assert await status_of(reader) == 413
    with pytest.raises(PhalanxError, match=r"RESOURCE_EXHAUSTED.*larger than max"):
        await router.client.generate("a" * 40 * MB)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"GET /livez HTTP/1.1\r\na: " + b"a" * 70_000, b"larger than 65536"),
        (b"GET /livez HTTP/1.1\r\n" + b"a: b\r\n" * 33_000 + b"\r\n", b"larger than 65536"),
        (LIVEZ * 100, b"pipelined"),
    ],
    ids=["one header", "many headers", "pipelining"],
)
async def test_heads_are_bounded(router, send, content, words):
    assert b" 400 " in await (await send(router, content)).readuntil(words)
    reader = await send(router, LIVEZ * 10)
    assert [await status_of(reader) for _ in range(10)] == [200] * 10


@pytest.mark.parametrize("content", [b"", b"POST /gen", post("/generate", b"{", 1)], ids=["idle", "head", "body"])
async def test_connections_that_wait_are_shed_and_never_one_with_an_answer(tokenizer_directory, send, caplog, content):
    async with fake_router(tokenizer_directory, max_connections=8) as router:
        router.shard.gate.clear()
        answered = await send(router, post("/v1/completions", SMALL))
        await eventually(lambda: router.scheduler.running)
        endings = [asyncio.create_task(closed(await send(router, content))) for _ in range(14)]
        assert await status_of(await send(router, LIVEZ)) == 200
        await eventually(lambda: count_done(endings) == 8)
        assert all(task.done() for task in endings[:7])
        router.shard.gate.set()
        assert await status_of(answered) == 200
        assert caplog.text.count("limit of 8 HTTP connections (--max-connections)") == 1


async def test_requests_cannot_take_the_connections_that_probes_need(tokenizer_directory, send):
    async with fake_router(tokenizer_directory, max_connections=8) as router:
        router.shard.gate.clear()
        statuses = []
        for count in range(1, 8):
            statuses.append(asyncio.create_task(status_of(await send(router, post("/v1/completions", SMALL)))))
            await eventually(lambda: len(router.scheduler.running) + len(router.scheduler.waiting) == count)  # noqa: B023
        refusal = await router.http.post("/v1/completions", json=SMALL)
        assert refusal.status_code == 429 and "--max-connections" in refusal.text
        assert await status_of(await send(router, LIVEZ)) == 200
        router.shard.gate.set()
        assert await asyncio.gather(*statuses) == [200] * 7


async def test_a_connection_that_never_finishes_a_request_is_closed(router, send, monkeypatch):
    monkeypatch.setattr(http_connections, "IDLE_SECONDS", 0.05)
    for content in (b"", b"GET /liv"):
        assert await status_of(await send(router, content)) is None


async def test_grpc_connections_without_a_call_are_shed(tokenizer_directory, send, caplog):
    async with fake_router(tokenizer_directory, max_connections=8) as router:
        router.shard.gate.clear()
        answer = asyncio.create_task(router.client.generate([5], max_new_tokens=1))
        await eventually(lambda: router.scheduler.running)
        endings = [asyncio.create_task(closed(await send(router, port="grpc_port"))) for _ in range(20)]
        await eventually(lambda: count_done(endings) >= 13)
        router.shard.gate.set()
        assert len((await answer).tokens) == 1 and await router.is_healthy()
        assert "limit of 8 gRPC connections" in caplog.text


@pytest.mark.parametrize(("hard", "connections"), [(4096, 1024), (1024, 256)])
def test_the_limit_on_open_files_is_raised_or_lowers_that_on_connections(hard, connections):
    program = f"""
from resource import *
from phalanx_router.serving.descriptors import make_room_for_connections
setrlimit(RLIMIT_NOFILE, (1024, {hard}))
print(make_room_for_connections(1024), getrlimit(RLIMIT_NOFILE)[0])"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == [str(connections), str(hard)]
    assert ("ulimit -Hn" in result.stderr) == (connections < 1024)


@pytest.mark.parametrize(("limit", "seconds", "dropped"), [(1, 60, 2), (1 << 30, 0.1, 3)], ids=["bytes", "time"])
async def test_unread_replies_are_bounded(tokenizer_directory, send, monkeypatch, caplog, limit, seconds, dropped):
    monkeypatch.setattr(http_connections, "UNREAD_SECONDS", seconds)
    monkeypatch.setattr(byte_budget, "OVERDUE_SECONDS", -1)
    closings = []
    close = http_connections.Slot.close
    monkeypatch.setattr(http_connections.Slot, "close", lambda slot: (closings.append(slot), close(slot)))
    async with fake_router(tokenizer_directory, max_unread_bytes=limit, payload_limit=20 * MB) as router:
        body = {"id": "a" * 8 * MB, "text_input": "a", "max_tokens": 1}  # the id comes back, and outgrows the kernel's
        request = post("/v2/models/fake/generate", body, headers="connection: close\r\n")
        readers = [await send(router, request, receive_buffer=1 << 16) for _ in range(3)]
        await eventually(lambda: len(closings) == dropped)
        assert ("--max-unread-bytes" if limit == 1 else "had read nothing") in caplog.text
        sizes = [len(await reader.read()) for reader in readers]
        assert sum(size < 8 * MB for size in sizes) == dropped


async def test_unread_grpc_replies_hold_requests_back_until_their_readers_are_overdue(tokenizer_directory, monkeypatch):
    monkeypatch.setattr(byte_budget, "OVERDUE_SECONDS", 600)
    async with fake_router(tokenizer_directory, max_unread_bytes=1 << 16) as router:
        text = "a b " * 10_000
        port, method = router.ports["grpc_port"], "/phalanx.v1.TextGeneration/Tokenize"
        calls = [await RawGrpcCall.open(port, method) for _ in range(2)]
        for call in calls:
            await call.upload(pb.TokenizeRequest(text=text).SerializeToString())
        endings = [asyncio.create_task(call.ending()) for call in calls]
        await eventually(lambda: all(call.received_bytes for call in calls))
        with pytest.raises(PhalanxError, match=r"RESOURCE_EXHAUSTED.*--max-unread-bytes"):
            await router.client.generate([5], max_new_tokens=1)
        assert (await router.http.post("/v1/completions", json=SMALL)).status_code == 429
        assert await router.is_healthy() and not count_done(endings)
        monkeypatch.setattr(byte_budget, "OVERDUE_SECONDS", -1)
        assert (await router.http.post("/v1/completions", json=SMALL)).is_success
        await eventually(lambda: count_done(endings) == 1)
        assert sum(call.is_closed for call in calls) == 1
        for call in calls:
            call.close()


async def test_a_burst_is_started_a_few_requests_a_turn_and_probes_go_first(router, send, monkeypatch):
    """Counts turns of the event loop, since a busy machine makes any of them long."""
    loop, turn, turns = asyncio.get_running_loop(), 0, []

    def tick():
        nonlocal turn, ticker
        turn, ticker = turn + 1, loop.call_soon(tick)

    acquire = router.model.admission.acquire
    monkeypatch.setattr(router.model.admission, "acquire", lambda *given: (turns.append(turn), acquire(*given)))
    readers = [await send(router, LIVEZ) for _ in range(301)]
    assert {await status_of(reader) for reader in readers} == {200}
    ticker = loop.call_soon(tick)
    for writer in send.writers[:-1]:
        writer.write(post("/v1/completions", SMALL))
    send.writers[-1].write(LIVEZ)
    assert await status_of(readers.pop()) == 200 and len(turns) < 100
    assert {await status_of(reader) for reader in readers} <= {200, 429}
    ticker.cancel()
    assert len(turns) == 300 and max(Counter(turns).values()) <= 2 * pacing._COST_PER_TURN


async def test_keepalive_pings_on_a_quiet_call_are_answered(router):
    router.shard.gate.clear()
    call = await RawGrpcCall.open(router.ports["grpc_port"])
    await call.upload(pb.GenerateRequest(text="a", max_new_tokens=1).SerializeToString())
    for _ in range(6):
        assert await call.ping()
        await asyncio.sleep(0.12)
    router.shard.gate.set()
    await call.ending()
    assert call.received_bytes
    call.close()
