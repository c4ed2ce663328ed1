"""Tokens per second through gRPC with the tuned and the reference kernels, at 1 and at 16 clients.

python -m benchmarks.kernels [flags for phalanx serve]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from phalanx import Client
from tests.support.servers import Server

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 128, 3


def tokens_per_second(client: Client, num_clients: int, rng: random.Random) -> float:
    def stream(prompt: list[int]) -> int:
        replies = client.generate_stream(prompt, max_new_tokens=NEW_TOKENS, ignore_eos=True)
        return sum(len(reply.tokens) for reply in replies)

    prompts = [rng.choices(range(1000, 30000), k=PROMPT_TOKENS) for _ in range(num_clients)]
    started = time.perf_counter()
    with ThreadPoolExecutor(num_clients) as pool:
        return sum(pool.map(stream, prompts)) / (time.perf_counter() - started)


def main() -> None:
    rates = {}
    for kernels in ("tuned", "reference"):
        with Server("--kernels", kernels, *sys.argv[1:]) as server:
            rng = random.Random(0)
            for clients in (1, 16):
                rounds = [tokens_per_second(server.client, clients, rng) for _ in range(ROUNDS)]
                rates[kernels, clients] = statistics.median(rounds)
    print("clients     tuned reference     ratio")
    for clients in (1, 16):
        tuned, reference = rates["tuned", clients], rates["reference", clients]
        print(f"{clients:7}{tuned:10.1f}{reference:10.1f}{tuned / reference:10.2f}")


if __name__ == "__main__":
    main()
