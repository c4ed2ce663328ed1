"""Perplexity and logprob error with quantized or lower-precision weights, arithmetic or KV cache.

    python -m benchmarks.accuracy [flags for phalanx serve]

The text is the first 512 tokens of each of the 24 longest help topics that come with Python.
"""

import math
import statistics
import sys
from pydoc_data.topics import topics

from tests.support.servers import Server

SETTINGS = [("--compute-dtype", "float32"), (), ("--kv-cache-dtype", "int8"), ("--quantize", "int8")]


def logprobs(server: Server) -> list[float]:
    texts = sorted(set(topics.values()), key=lambda text: (-len(text), text))[:24]
    prompts = ([token.id for token in server.client.tokenize(text)[:512]] for text in texts)
    replies = (server.client.generate(ids, max_new_tokens=0, prompt_logprobs=True) for ids in prompts)
    return [token.logprob for reply in replies for token in reply.summary.prompt_tokens[1:]]


def main() -> None:
    exact: list[float] = []
    for flags in SETTINGS:
        with Server(*flags, *sys.argv[1:]) as server:
            values = logprobs(server)
        exact = exact or values
        perplexity, base = (math.exp(-statistics.mean(each)) for each in (values, exact))
        errors = [abs(a - b) for a, b in zip(values, exact, strict=True)]
        name = " ".join(flags) or "default"
        print(f"{name:26} perplexity {perplexity:.3f} ({perplexity / base - 1:+.2%}), ", end="")
        print(f"logprob error {statistics.mean(errors):.2g} on average, {max(errors):.2g} at most")


if __name__ == "__main__":
    main()
