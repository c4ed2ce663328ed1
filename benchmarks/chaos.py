"""Chaos and soak test: SmolLM2 streams through 30 faults, then 10,000 mixed requests. Any wrong outcome fails it.

python -m benchmarks.chaos [seed]
"""

import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

from tests.support import checkpoints, soak
from tests.support.chaos import Chaos
from tests.support.servers import Server

FAULTS, NEW_TOKENS, REQUESTS = 30, 128, 10_000
LEVEL_MEGABYTES = 10


def main(seed: int) -> None:
    with Server("--num-shard", 2, "--max-restarts", FAULTS) as server:
        chaos = Chaos(server, seed, NEW_TOKENS)
        asyncio.run(chaos.run(FAULTS))
        replays = server.metric("phalanx_replays_total")
    print(f"{FAULTS} faults, {replays:.0f} replays, {chaos.replies} replies: all bit-identical")
    for name, pauses in chaos.pauses.items():
        print(f"pause after {name} until every stream went on: ", end="")
        print(f"median {statistics.median(pauses):.1f} s, longest {max(pauses):.1f} s, of {len(pauses)}", flush=True)

    with (
        tempfile.TemporaryDirectory() as directory,
        Server("--model-id", checkpoints.write_llama(Path(directory)), "--num-shard", 2, *soak.FLAGS) as server,
    ):
        outcomes, megabytes = soak.soak(server, REQUESTS, seed)
    print(f"{REQUESTS} requests with one outcome each: {dict(outcomes)}")
    print("blocks, tasks and descriptors are at their baseline")
    print("MB after each quarter:", ", ".join(f"{each:.1f}" for each in megabytes))
    assert megabytes[-1] - megabytes[1] < LEVEL_MEGABYTES, "memory has not levelled off"


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
