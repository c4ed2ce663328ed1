"""The loads that are timed, on Phalanx and on the baselines alike. Those with an aim come first."""

import random
from typing import Any, NamedTuple

from benchmarks.gpu_acceptance.scale import SCALE

WARM_UP_STEPS = 4
SAMPLED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
PENALIZED = SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}


class Load(NamedTuple):
    name: str
    contexts: list[int]  # the prompt lengths of the streams that decode
    chunks: int = 0  # of other prompts, in each step
    chunk_tokens: int = 0
    chunks_per_prompt: int = 1
    sampling: dict[str, Any] | None = None

    @property
    def steps(self) -> int:
        return SCALE.decode_steps if self.contexts else SCALE.prefill_steps

    def figures(self, key: str, step_seconds: float) -> dict[str, Any]:
        tokens = len(self.contexts) + self.chunks * self.chunk_tokens
        return {"load": key, "step_ms": 1e3 * step_seconds, "tokens_per_second": tokens / step_seconds}


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(SCALE.config["vocab_size"]), k=tokens)


def _decode(streams: int, tokens: int, kind: str = "greedy", sampling: dict[str, Any] | None = None) -> Load:
    return Load(f"Decode, {streams} x {tokens:,} tokens, {kind}", [tokens] * streams, sampling=sampling)


_FEW, _SOME, _MANY = SCALE.streams
_SHORT, _USUAL, _LONG = SCALE.short_tokens, SCALE.usual_tokens, SCALE.long_tokens
_PROMPT, _CHUNK = SCALE.step_tokens // 4, SCALE.step_tokens // 32
LOADS = {
    "one": _decode(1, _SHORT),
    "prefill": Load(f"Prefill, 4 x {_PROMPT:,} tokens", [], 4, _PROMPT),
    "short": _decode(_SOME, _SHORT),
    "long": Load(f"Decode, {_SOME} x {_SHORT} tokens and 1 x {_LONG:,}", [_SHORT] * _SOME + [_LONG]),
    "mixed": Load(f"Decode, {_SOME} x {_SHORT} tokens, and {_CHUNK} prompt tokens", [_SHORT] * _SOME, 1, _CHUNK, 8),
    "few": _decode(_FEW, _SHORT),
    "many": _decode(_MANY, _SHORT),
    "greedy": _decode(_MANY, _USUAL),
    "sampled": _decode(_MANY, _USUAL, "top-k and top-p", SAMPLED),
    "penalized": _decode(_MANY, _USUAL, "top-k, top-p and penalties", PENALIZED),
}
