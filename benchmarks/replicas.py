"""Multi-turn chats on several replicas: each routing's prefix cache hit rate, and the pause when one is killed.

python -m benchmarks.replicas [REPLICAS] [flags for phalanx serve]
"""

import asyncio
import os
import random
import signal
import statistics
import sys
import time
from itertools import pairwise

from phalanx import AsyncClient
from phalanx.v1.generation_pb2 import Summary
from tests.support.servers import Server, wait_until

CHATS, AT_ONCE, TURNS = 16, 8, 5
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 64, (32, 160), (16, 48)
KILLS = 5


def words(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 30000), k=count)


async def chats(address: str) -> list[Summary]:
    """Each turn sends the whole chat so far, after a system prompt that all share."""
    system, semaphore, summaries = words(random.Random(-1), SYSTEM_TOKENS), asyncio.Semaphore(AT_ONCE), []

    async def chat(rng: random.Random) -> None:
        history = list(system)
        async with semaphore:
            for _ in range(TURNS):
                history += words(rng, rng.randint(*QUESTION_TOKENS))
                reply = await client.generate(history, max_new_tokens=rng.randint(*ANSWER_TOKENS), ignore_eos=True)
                history += [token.id for token in reply.tokens]
                summaries.append(reply.summary)

    async with AsyncClient(address) as client:
        await asyncio.gather(*(chat(random.Random(seed)) for seed in range(CHATS)))
    return summaries


async def pause_after_a_kill(server: Server, rng: random.Random) -> float:
    """The longest gap in streams that have 32 tokens in and are 32 tokens into their answers."""

    async def stream(times: list[float]) -> None:
        async for _ in client.generate_stream(words(rng, 32), max_new_tokens=64, ignore_eos=True):
            times.append(time.perf_counter())

    async with AsyncClient(server.address) as client, asyncio.TaskGroup() as tasks:
        arrivals: list[list[float]] = [[] for _ in range(AT_ONCE)]
        for times in arrivals:
            tasks.create_task(stream(times))
        while max(map(len, arrivals)) < 32:
            await asyncio.sleep(0.01)
        killed_at = time.perf_counter()
        os.kill(server.records("^started shard 0 of replica 0$")[-1]["pid"], signal.SIGKILL)
    return max(later - earlier for times in arrivals for earlier, later in pairwise(times) if later > killed_at)


def main(replicas: str = "2", *flags: str) -> None:
    print("routing      cached  median first token s  total s")
    for routing in ("round-robin", "prefix"):
        with Server("--num-replicas", replicas, "--replica-routing", routing, *flags) as server:
            began = time.perf_counter()
            summaries = asyncio.run(chats(server.address))
            seconds = time.perf_counter() - began
            cached = sum(each.usage.cached_input_tokens for each in summaries)
            share = cached / sum(each.usage.input_tokens for each in summaries)
            first = statistics.median(each.timings.queue_seconds + each.timings.prefill_seconds for each in summaries)
            print(f"{routing:12}{share:7.1%}{first:22.2f}{seconds:9.1f}", flush=True)
    with Server("--num-replicas", replicas, *flags) as server:
        pauses = []
        for seed in range(KILLS):
            wait_until(lambda: server.metric("phalanx_replica_up") == int(replicas))
            pauses.append(asyncio.run(pause_after_a_kill(server, random.Random(seed))))
    print(f"pause after a kill: median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
