"""Perplexity and logprob error with quantized or lower-precision weights, arithmetic or KV cache.

    python -m benchmarks.accuracy [--topics N] [--setting=FLAGS ...] [flags for phalanx serve]

The text is the first 512 tokens of each of the longest help topics that come with Python. Each setting is compared
with float32 arithmetic on the same weights.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics

from tests.support.servers import Server

EXACT = "--compute-dtype float32"
SETTINGS = ["", "--kv-cache-dtype int8", "--quantize int8", "--quantize fp8", "--quantize int4"]


def logprobs(server: Server, num_topics: int) -> list[float]:
    texts = sorted(set(topics.values()), key=lambda text: (-len(text), text))[:num_topics]
    prompts = ([token.id for token in server.client.tokenize(text)[:512]] for text in texts)
    replies = (server.client.generate(ids, max_new_tokens=0, prompt_logprobs=True) for ids in prompts)
    return [token.logprob for reply in replies for token in reply.summary.prompt_tokens[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--topics", type=int, default=24)
    parser.add_argument("--setting", action="append", help="flags to compare, or nothing for the defaults")
    own, flags = parser.parse_known_args()
    exact: list[float] = []
    for setting in [EXACT, *(own.setting or SETTINGS)]:
        with Server(*setting.split(), *flags) as server:
            values = logprobs(server, own.topics)
        exact = exact or values
        perplexity, base = (math.exp(-statistics.mean(each)) for each in (values, exact))
        errors = [abs(a - b) for a, b in zip(values, exact, strict=True)]
        name = setting or "default"
        print(f"{name:26} perplexity {perplexity:.3f} ({perplexity / base - 1:+.2%}), ", end="")
        print(f"logprob error {statistics.mean(errors):.2g} on average, {max(errors):.2g} at most")


if __name__ == "__main__":
    main()
