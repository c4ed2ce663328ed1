"""Faults, floods and a soak. Any wrong outcome fails it.

python -m benchmarks.chaos [seed] [--only faults|floods|soak] [--requests 200000]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from tests.support import checkpoints, hard_conditions, soak
from tests.support.chaos import Chaos
from tests.support.floods import FLOODS
from tests.support.servers import Server

FAULTS, NEW_TOKENS = 30, 128
LEVEL_MEGABYTES = 10


def run_faults(given: argparse.Namespace, directory: Path) -> None:
    with Server("--num-shard", 2, "--max-restarts", FAULTS) as server:
        chaos = Chaos(server, given.seed, NEW_TOKENS)
        asyncio.run(chaos.run(FAULTS))
        replays = server.metric("phalanx_replays_total")
    print(f"{FAULTS} faults, {replays:.0f} replays, {chaos.replies} replies: all bit-identical")
    for name, pauses in chaos.pauses.items():
        print(f"pause after {name} until every stream went on: ", end="")
        print(f"median {statistics.median(pauses):.1f} s, longest {max(pauses):.1f} s, of {len(pauses)}", flush=True)


def run_floods(given: argparse.Namespace, directory: Path) -> None:
    model = checkpoints.write_llama(directory, max_position_embeddings=hard_conditions.CONTEXT_TOKENS)
    with hard_conditions.hard_pressed_server(model, given.scale) as server:
        conditions = hard_conditions.HardConditions(server, given.scale)
        print(f"the server holds {conditions.baseline_megabytes:.0f} MB, and is killed at", end=" ")
        print(f"{conditions.limit_megabytes:.0f} MB")
        for name in given.flood or FLOODS:
            seen = conditions.run(name)
            print(f"{name}: {seen.outcomes}; at most {seen.most_megabytes:.0f} MB;", end=" ")
            print(f"{seen.probes} probes passed, the slowest in {1000 * seen.slowest_probe:.0f} ms;", end=" ")
            print(f"the stream's longest gap was {1000 * seen.longest_gap:.0f} ms", flush=True)


def run_soak(given: argparse.Namespace, directory: Path) -> None:
    model = checkpoints.write_llama(directory / "model")
    with Server("--model-id", model, "--num-shard", 2, *soak.flags(directory / "repository")) as server:
        began = time.monotonic()
        outcomes, megabytes = soak.soak(server, given.requests, given.seed, report=lambda line: print(line, flush=True))
    print(f"{given.requests} requests in {time.monotonic() - began:.0f} s with one outcome each: {dict(outcomes)}")
    print("blocks, tasks and descriptors are at their baseline")
    assert megabytes[-1] - megabytes[1] < LEVEL_MEGABYTES, "memory has not levelled off"


def main() -> None:
    parts = {"faults": run_faults, "floods": run_floods, "soak": run_soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--requests", type=int, default=10_000, help="of the soak")
    parser.add_argument("--flood", choices=FLOODS, action="append", help="only this one; may be repeated")
    parser.add_argument("--scale", type=float, default=1, help="of the floods and the server's bounds, from 0.1 to 1")
    given = parser.parse_args()
    for name in [given.only] if given.only else parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](given, Path(directory))


if __name__ == "__main__":
    main()
