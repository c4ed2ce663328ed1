"""The router's throughput ceiling and CPU time, with shards that take no time.

    python -m benchmarks.router_ceiling

The clients read every byte but parse none, since they share the machine with the router.
"""

import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import NamedTuple

import aiohttp
import grpc
import psutil
import uvloop

from phalanx.v1 import generation_pb2 as pb
from phalanx_launcher.artifacts.download import locate
from tests.support.checkpoints import SMOLLM2
from tests.support.servers import Server

SECONDS = 4
NEW_TOKENS = 500_000  # more than any stream gets to


class Case(NamedTuple):
    api: str
    streams: int
    queued: int = 0
    context: int = 256
    replicas: int = 1
    shards: int = 1


CASES = [Case(api, streams) for api in ("grpc", "http") for streams in (1, 64, 256, 512)]
CASES += [Case("http", 256, queued=256), Case("http", 256, queued=2560), Case("http", 256, context=2560)]
CASES += [Case("http", 512, replicas=4, shards=shards) for shards in (1, 4)]


async def read_grpc(channel: grpc.aio.Channel, prompt: list[int], reads: Iterator[int]) -> None:
    method = channel.unary_stream("/phalanx.v1.TextGeneration/GenerateStream", pb.GenerateRequest.SerializeToString)
    async for _ in method(pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt), max_new_tokens=NEW_TOKENS)):
        next(reads)


async def read_http(session: aiohttp.ClientSession, prompt: list[int], reads: Iterator[int]) -> None:
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "stream": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        async for _ in reply.content.iter_any():
            next(reads)


async def measure(router: Server, case: Case) -> None:
    async def counters() -> list[float]:
        names = ("phalanx_output_tokens_total", "phalanx_step_seconds_count")
        counts = [await asyncio.to_thread(router.metric, name) for name in names]
        return [time.perf_counter(), sum(psutil.Process(router.popen.pid).cpu_times()[:2]), next(reads), *counts]

    rng, reads = random.Random(0), count()
    session = aiohttp.ClientSession(router.url, connector=aiohttp.TCPConnector(limit=0))
    async with session, grpc.aio.insecure_channel(router.address) as channel:
        prompts = [rng.choices(range(1000, 30000), k=case.context) for _ in range(case.streams + case.queued)]
        read = partial(read_grpc, channel) if case.api == "grpc" else partial(read_http, session)
        tasks = [asyncio.create_task(read(prompt, reads)) for prompt in prompts]
        while await asyncio.to_thread(router.metric, "phalanx_batch_admissions_sum") < case.streams or (
            await asyncio.to_thread(router.metric, "phalanx_queued_sequences") != case.queued
        ):
            await asyncio.sleep(0.2)
        before = await counters()
        await asyncio.sleep(SECONDS)
        seconds, busy, writes, tokens, steps = (now - then for now, then in zip(await counters(), before, strict=True))
        assert not any(task.done() for task in tasks), "a stream ended early"
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    print(
        "{:4}{:9}{:8}{:9}{:10}{:8}".format(*case)
        + f"{tokens / seconds:10.0f}{1e3 * busy / steps:13.2f}{1e6 * busy / tokens:14.1f}{tokens / writes:14.1f}",
        flush=True,
    )


def main() -> None:
    directory = locate(SMOLLM2).directory
    print("api   streams  queued  context  replicas  shards  tokens/s  CPU ms/step  CPU us/token  tokens/write")
    for case in CASES:
        with ExitStack() as stack:
            sockets = stack.enter_context(tempfile.TemporaryDirectory())
            flags = ["--max-batch-size", case.streams, "--max-concurrent-requests", case.streams + case.queued]
            for replica in range(case.replicas):
                paths = [f"{sockets}/{replica}-{rank}" for rank in range(case.shards)]
                command = [sys.executable, "-m", "benchmarks.instant_shard", directory, *paths]
                stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
                flags += ["--master-shard-uds-path", paths[0]]
            router = stack.enter_context(Server(*flags, command="router"))
            uvloop.run(measure(router, case))


if __name__ == "__main__":
    main()
