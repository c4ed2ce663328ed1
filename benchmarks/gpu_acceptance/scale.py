"""All that differs between the run on a GPU and the toy run on a CPU."""

from typing import Any, NamedTuple

import torch

from tests.support.in_process import LLAMA_3_8B


class Scale(NamedTuple):
    device: str
    config: dict[str, Any]
    dtype: torch.dtype
    cache_tokens: int | None  # None is all that fit
    step_tokens: int  # the most prompt tokens in a step
    streams: tuple[int, int, int]  # in a small, a middling and a large batch
    short_tokens: int  # these three are the lengths of prompts
    usual_tokens: int
    long_tokens: int
    decode_steps: int
    prefill_steps: int
    copy_bytes: int
    product_size: int
    compile_options: dict[str, Any]
    answer_tokens: int  # enough that a shard can be killed in the middle of them


FULL = Scale(
    device="cuda",
    config=LLAMA_3_8B | {"max_position_embeddings": 33 * 1024},
    dtype=torch.bfloat16,
    cache_tokens=None,
    step_tokens=8192,
    streams=(32, 64, 256),
    short_tokens=256,
    usual_tokens=1000,
    long_tokens=32768,
    decode_steps=64,
    prefill_steps=8,
    copy_bytes=1 << 31,
    product_size=8192,
    compile_options={"mode": "reduce-overhead"},
    answer_tokens=600,
)
_TOY_SHAPE = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TOY = Scale(
    device="cpu",
    config=LLAMA_3_8B | _TOY_SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2},
    dtype=torch.float32,
    cache_tokens=16384,
    step_tokens=128,
    streams=(2, 4, 16),
    short_tokens=8,
    usual_tokens=40,
    long_tokens=512,
    decode_steps=4,
    prefill_steps=2,
    copy_bytes=1 << 22,
    product_size=256,
    compile_options={"backend": "aot_eager"},  # traces as on a GPU, and spares the C++ compiler's minute
    answer_tokens=300,
)
SCALE = FULL if torch.cuda.is_available() else TOY


def synchronize() -> None:
    if SCALE is FULL:
        torch.cuda.synchronize()
