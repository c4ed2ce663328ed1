"""Good, bad and abandoned requests from three times as many callers as the server admits."""

import asyncio
import random
from collections import Counter
from contextlib import aclosing

import grpc
import httpx
import psutil

from phalanx import AsyncClient, PhalanxError
from tests.support.servers import wait_until

MAX_REQUESTS = 12
FLAGS = ("--max-concurrent-requests", MAX_REQUESTS, "--max-batch-total-tokens", 768)
_OUTCOMES = {200: "ok", 400: "invalid", 429: "overloaded"}
_OUTCOMES |= {grpc.StatusCode.INVALID_ARGUMENT: "invalid", grpc.StatusCode.RESOURCE_EXHAUSTED: "overloaded"}


async def _over_grpc(client, prompt, options, leaves):
    try:
        async with aclosing(
            client.generate_stream(prompt, max_new_tokens=options.pop("max_tokens"), **options)
        ) as replies:
            async for _ in replies:
                if leaves:
                    return "left"
    except PhalanxError as error:
        return _OUTCOMES[error.code]
    return "ok"


async def _over_http(http, prompt, options, leaves):
    async with http.stream("POST", "/v1/completions", json={"prompt": prompt, "stream": True, **options}) as reply:
        if leaves and reply.status_code == 200:
            return "left"
        assert (await reply.aread()).endswith(b"[DONE]\n\n") == (reply.status_code == 200)
        return _OUTCOMES[reply.status_code]


async def _load(server, count, rng):
    seen, left = Counter(), iter(range(count))

    async def caller(client, http):
        for _ in left:
            kind = rng.choice(["good", "good", "bad", "abandoned"])
            prompt = [rng.randrange(3, 9)] * 40 + rng.choices(range(3, 200), k=rng.randint(1, 60))
            options = {"max_tokens": 300 if kind == "abandoned" else rng.randint(1, 24), "ignore_eos": True}
            options["temperature"] = -1 if kind == "bad" else rng.random()
            way, via = rng.choice([(_over_grpc, client), (_over_http, http)])
            outcome = await way(via, prompt, options, leaves=kind == "abandoned")
            assert outcome in ("overloaded", {"good": "ok", "bad": "invalid", "abandoned": "left"}[kind])
            seen[outcome] += 1
            if outcome == "overloaded":
                await asyncio.sleep(0.3)

    async with AsyncClient(server.address) as client, httpx.AsyncClient(base_url=server.url, timeout=60) as http:
        await asyncio.gather(*(caller(client, http) for _ in range(3 * MAX_REQUESTS)))
    return seen


def soak(server, count, seed):
    """Returns the callers' outcomes, and the megabytes that the server held after each quarter of the requests."""
    rng, seen, megabytes = random.Random(seed), Counter(), []
    processes = psutil.Process(server.popen.pid).children()

    def held():
        counts = [server.metric("phalanx_event_loop_tasks"), *(process.num_fds() for process in processes)]
        return [*counts, server.metric("phalanx_cache_blocks", state="held")]

    server.client.generate([5], max_new_tokens=1)
    baseline, before = held(), server.metric("phalanx_requests_ended_total")
    for _ in range(4):
        seen += asyncio.run(_load(server, count // 4, rng))
        wait_until(lambda: all(now <= then for now, then in zip(held(), baseline, strict=True)))
        megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)

    def ended(**labels):
        return server.metric("phalanx_requests_ended_total", **labels)

    assert server.metric("phalanx_requests_received_total") == ended() == before + count
    assert [ended(outcome=name) for name in ("invalid", "overloaded")] == [seen["invalid"], seen["overloaded"]]
    assert ended(outcome="ok") + ended(outcome="cancelled") == before + seen["ok"] + seen["left"]
    assert ended(outcome="ok") >= before + seen["ok"]  # an answer may end before the server sees its caller leave
    wait_until(lambda: len(server.records("^request ended$")) == before + count)
    assert len({record["request_id"] for record in server.records("^request ended$")}) == before + count
    assert not server.errors
    return seen, megabytes
