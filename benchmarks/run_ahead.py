"""Tokens per second with --run-ahead off and with the default, at 1 and at 16 clients.

    python -m benchmarks.run_ahead [flags for phalanx serve]

Both servers are up at once and take turns, so that the machine's drift falls on both alike.
"""

import random
import statistics
import sys

from benchmarks.kernels import tokens_per_second
from tests.support.servers import Server

ROUNDS = {1: 7, 16: 3}

if __name__ == "__main__":
    with Server("--run-ahead", "off", *sys.argv[1:]) as serial, Server(*sys.argv[1:]) as ahead:
        print("clients    serial     ahead     ratio")
        for clients, rounds in ROUNDS.items():
            rates = [
                [tokens_per_second(server.client, clients, random.Random(seed)) for server in (serial, ahead)]
                for seed in range(rounds)
            ]
            off, on = map(statistics.median, zip(*rates, strict=True))
            print(f"{clients:7}{off:10.1f}{on:10.1f}{statistics.median(b / a for a, b in rates):10.2f}")
