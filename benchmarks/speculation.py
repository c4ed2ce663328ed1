"""Tokens per second with and without speculative decoding, on a task that copies its input and on free writing.

    python -m benchmarks.speculation [flags for phalanx serve]

Both servers are up at once and take turns, so that the machine's drift falls on both alike.
"""

import statistics
import sys

from tests.support.servers import Server

ROUNDS = 7
CODE = '''def summarise(orders):
    """Return the total and the largest amount for each customer."""
    totals = {}
    largest = {}
    for order in orders:
        if order.cancelled or order.amount is None:
            continue
        name = order.customer.strip().lower()
        totals[name] = totals.get(name, 0) + order.amount
        largest[name] = max(largest.get(name, 0), order.amount)
    return [(name, totals[name], largest[name]) for name in sorted(totals)]
'''
TASKS = {
    "copy": (
        [{"role": "user", "content": f"Rename the function to report and repeat it in full:\n\n```python\n{CODE}```"}],
        {"max_new_tokens": 110},
    ),
    "write": (
        [{"role": "user", "content": "Write a story about a lighthouse keeper who receives a strange letter."}],
        {"max_new_tokens": 200, "temperature": 0.8, "top_p": 0.95, "ignore_eos": True},
    ),
}


def main() -> None:
    with Server(*sys.argv[1:]) as plain, Server("--speculate", 7, *sys.argv[1:]) as speculating:
        print("task      plain speculating     ratio")
        for task, (prompt, options) in TASKS.items():
            rates = []
            for seed in range(ROUNDS):
                replies = [server.client.generate(prompt, seed=seed, **options) for server in (plain, speculating)]
                assert replies[0].tokens == replies[1].tokens
                rates.append([(len(reply.tokens) - 1) / reply.summary.timings.decode_seconds for reply in replies])
            without, with_ = map(statistics.median, zip(*rates, strict=True))
            print(f"{task:5}{without:10.1f}{with_:12.1f}{statistics.median(b / a for a, b in rates):10.2f}")


if __name__ == "__main__":
    main()
