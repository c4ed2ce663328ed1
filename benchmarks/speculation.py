"""Tokens per second with and without speculative decoding: copying a function, and answering chat questions.

    python -m benchmarks.speculation [--draft-model ID] [flags for phalanx serve]

Without a draft model it measures `--speculate 7`. Both servers are up at once and take turns, so that the machine's
drift falls on both alike.
"""

import argparse

from tests.support.servers import Server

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
QUESTIONS = [
    "Why is the sky blue?",
    "How do I make a good omelette?",
    "What is the difference between a list and a tuple in Python?",
    "Give me three tips for a job interview.",
    "What caused the First World War?",
    "Write a short email asking my landlord to fix the heating.",
    "Explain compound interest to a teenager.",
    "What should I see on a weekend in Rome?",
]
TASKS = {  # prompts, and the temperature
    "copy": ([f"Rename the function to report and repeat it in full:\n\n```python\n{CODE}```"] * 2, 0.0),
    "chat": (QUESTIONS, 0.0),
    "chat at 0.7": (QUESTIONS, 0.7),
}
NEW_TOKENS = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--draft-model")
    own, flags = parser.parse_known_args()
    drafter = ("--draft-model", own.draft_model) if own.draft_model else ("--speculate", 7)
    with Server(*flags) as plain, Server(*drafter, *flags) as speculating:
        print("task            plain speculating     ratio")
        for task, (prompts, temperature) in TASKS.items():
            tokens, seconds = 0, {plain: 0.0, speculating: 0.0}
            for seed, prompt in enumerate(prompts):
                chat, answers = [{"role": "user", "content": prompt}], []
                for server in seconds:
                    reply = server.client.generate(chat, seed=seed, temperature=temperature, max_new_tokens=NEW_TOKENS)
                    seconds[server] += reply.summary.timings.decode_seconds
                    answers.append(reply.tokens)
                assert answers[0] == answers[1]
                tokens += len(answers[0]) - 1
            without, with_ = (tokens / each for each in seconds.values())
            print(f"{task:11}{without:10.1f}{with_:12.1f}{with_ / without:10.2f}")


if __name__ == "__main__":
    main()
