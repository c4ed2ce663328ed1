"""Tokens per second on two cores while another process is busy on one, against what the free core gives alone.

    python -m benchmarks.busy_neighbour [flags for phalanx serve]

The servers of one row are up at once and take turns, so that the machine's drift falls on all alike.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median

from tests.support.servers import Server

ROUNDS, NEW_TOKENS = 3, 256
SETTLING_SECONDS = 1.5  # so that each run begins on all cores, and includes noticing the busy one


@contextmanager
def confined_to(cores: set[int]) -> Iterator[None]:
    """Processes that start meanwhile inherit this."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextmanager
def busy_loop(core: int) -> Iterator[None]:
    with confined_to({core}):
        loop = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        loop.kill()
        loop.wait()


@contextmanager
def server_on(cores: set[int], *flags: object) -> Iterator[Server]:
    with confined_to(cores):
        server = Server(*flags)
    with server:
        yield server


def speed(server: Server, busy_core: int | None = None) -> float:
    time.sleep(SETTLING_SECONDS)
    with nullcontext() if busy_core is None else busy_loop(busy_core):
        reply = server.client.generate("Once upon a time", max_new_tokens=NEW_TOKENS, ignore_eos=True)
    return (NEW_TOKENS - 1) / reply.summary.timings.decode_seconds


def main() -> None:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    flags = ["--max-batch-total-tokens", 4096, *sys.argv[1:]]
    print("shards  both free  one core alone  first busy  second busy")
    for num_shards in (1, 2):
        sharded = ["--num-shard", num_shards, *flags]
        with server_on({first}, *sharded) as alone, server_on({first, second}, *sharded) as both:
            runs = [(speed(both), speed(alone), speed(both, first), speed(both, second)) for _ in range(ROUNDS)]
        free, one, *busy = map(median, zip(*runs, strict=True))
        print(f"{num_shards:6} {free:10.1f} {one:15.1f}", *(f"{each:6.1f} {each / one:4.0%}" for each in busy))


if __name__ == "__main__":
    main()
