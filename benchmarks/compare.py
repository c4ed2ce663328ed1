"""Compares OpenAI-compatible servers, one at a time, on four workloads, start time and memory.

    python -m benchmarks.compare 'NAME=COMMAND with {port}' ... [--only single,batch] [--rounds 3]

The last column is the first server's advantage over the best of the others.
"""

import asyncio
import os
import random
import shlex
import signal
import socket
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import NamedTuple

import click
import psutil

from phalanx_launcher.commands.bench.load import Target, run_level
from phalanx_launcher.commands.bench.workload import Workload


class Race(NamedTuple):
    clients: int
    requests: int
    workload: Workload


RACES = {
    "single": Race(1, 3, Workload((32, 32), (128, 128), prompts="ids")),
    "batch": Race(16, 32, Workload((32, 192), (48, 144), temperature=0.8, top_p=0.95, prompts="ids")),
    "long": Race(1, 1, Workload((2048, 2048), (32, 32), prompts="ids")),
    "prefix": Race(8, 16, Workload((32, 32), (32, 32), shared_prefix_tokens=1024, prompts="ids")),
}
WARM_UP = Race(4, 4, Workload((16, 64), (8, 16), temperature=0.8, top_p=0.95, prompts="ids"))


@contextmanager
def started(command: str) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", shlex.split(command.replace("{port}", str(port)))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = psutil.Popen(arguments, stdout=log, stderr=log, process_group=0)
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise click.ClickException(f"this did not start: {command}\n{''.join(log.readlines()[-20:])}")
                time.sleep(0.1)
            yield url, server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


async def run_races(url: str, names: list[str], rounds: int) -> dict[str, float]:
    async with aclosing(Target(url)) as target:
        model = await target.first_model()

        async def run(race: Race, seed: str) -> dict:
            bodies = race.workload.bodies(model, race.requests, random.Random(seed))
            level = await run_level(target, "completions", bodies, concurrency=race.clients)
            if level["output_tokens"] != sum(body["max_tokens"] for body in bodies):
                raise click.ClickException(f"tokens are missing: {level['errors']}")
            return level

        await run(WARM_UP, "warm-up")
        figures = {}
        for name in names:
            levels = [await run(RACES[name], f"{name} {index}") for index in range(rounds)]
            if name == "long":
                figures["long, first token ms"] = statistics.median(each["first_token_ms"]["p50"] for each in levels)
            else:
                figures[f"{name}, tokens/s"] = statistics.median(each["output_tokens_per_second"] for each in levels)
        return figures


@click.command(help=__doc__)
@click.argument("servers", nargs=-1, required=True)
@click.option("--only", default=",".join(RACES))
@click.option("--rounds", default=3)
def main(servers: list[str], only: str, rounds: int) -> None:
    columns = {}
    for name, command in (server.split("=", 1) for server in servers):
        launched = time.perf_counter()
        with started(command) as (url, process):
            columns[name] = {"start, s": time.perf_counter() - launched}
            columns[name] |= asyncio.run(run_races(url, only.split(","), rounds))
            family = [process, *process.children(recursive=True)]
            columns[name]["memory, MB"] = sum(member.memory_full_info().pss for member in family) / 1e6
    print(" " * 22 + "".join(f"{name:>14}" for name in columns))
    for row in next(iter(columns.values())):
        ours, *theirs = values = [column[row] for column in columns.values()]
        ratios = [ours / other if row.endswith("/s") else other / ours for other in theirs]
        print(f"{row:22}" + "".join(f"{value:14.1f}" for value in values) + (f"{min(ratios):8.2f}" if ratios else ""))


if __name__ == "__main__":
    main()
