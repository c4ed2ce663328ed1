"""The worst inter-token latency of four running streams during the chunked prefill of a 4,000-token prompt.

python -m benchmarks.fairness [flags for phalanx serve]
"""

import asyncio
import random
import sys
import time
from itertools import pairwise

from phalanx import AsyncClient
from tests.support.servers import Server

STREAMS, PROMPT_TOKENS, ROUNDS = 4, 4000, 3


async def one_round(address: str, rng: random.Random) -> None:
    async def stream(times: list[float]) -> None:
        async for _ in client.generate_stream(rng.choices(range(1000, 30000), k=32), ignore_eos=True):
            times.append(time.perf_counter())

    async with AsyncClient(address) as client:
        arrivals: list[list[float]] = [[] for _ in range(STREAMS)]
        tasks = [asyncio.create_task(stream(times)) for times in arrivals]
        while not all(arrivals):
            await asyncio.sleep(0.1)
        reply = await client.generate(rng.choices(range(1000, 30000), k=PROMPT_TOKENS), max_new_tokens=2)
        for task in tasks:
            task.cancel()
    gap = max(later - earlier for times in arrivals for earlier, later in pairwise(times))
    print(f"longest gap {gap:.3f} s; the prompt took {reply.summary.timings.prefill_seconds:.2f} s")


if __name__ == "__main__":
    with Server(*sys.argv[1:]) as server:
        for seed in range(ROUNDS):
            asyncio.run(one_round(server.address, random.Random(seed)))
