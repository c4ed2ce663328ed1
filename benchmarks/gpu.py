"""One shard's decode and prefill speed at Llama-3-8B's shape, against the GPU's roofline: `make bench-gpu`.

It times whole steps, sampling and the read back included, but no router. Without a GPU it runs a toy on the CPU.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.loading import LoadedShard
from tests.support.in_process import LLAMA_3_8B, Streams, load, write_checkpoint

STREAMS = (1, 32, 256)


class Scale(NamedTuple):
    config: dict[str, Any]
    dtype: torch.dtype
    settings: dict[str, Any]
    prompt_tokens: int  # of each decoding stream
    decode_steps: int
    prefill: tuple[int, int]  # prompts in a step, and the tokens of each
    copy_bytes: int
    product_size: int


FULL = Scale(LLAMA_3_8B, torch.bfloat16, {"device": "cuda"}, 256, 128, (4, 2048), 1 << 31, 8192)
_TOY_SHAPE = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TOY = Scale(
    LLAMA_3_8B | _TOY_SHAPE,
    torch.float32,
    {"device": "cpu", "max_batch_total_tokens": 8192},
    8,
    4,
    (2, 64),
    1 << 22,
    256,
)


def median_seconds(action: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure_limits(scale: Scale, device: torch.device) -> tuple[float, float]:
    """Bytes per second in a copy, read and written both, and operations per second in a large product."""
    source, target = torch.zeros(2, scale.copy_bytes, dtype=torch.uint8, device=device)
    a, b = torch.randn(2, scale.product_size, scale.product_size, dtype=scale.dtype, device=device)
    # Ten at a time, so that launching and waiting hardly count.
    copy_seconds = median_seconds(lambda: [target.copy_(source) for _ in range(10)], device, 5) / 10
    product_seconds = median_seconds(lambda: [a @ b for _ in range(10)], device, 5) / 10
    return 2 * scale.copy_bytes / copy_seconds, 2 * scale.product_size**3 / product_seconds


def least_work(shard: LoadedShard, config: ModelConfig, sequences: int, known: int, new: int) -> tuple[float, float]:
    """The bytes that a step must read and the operations that it must do, if each sequence adds `new` tokens."""
    projections, head = shard.model.projections, shard.model.head.table
    cached_bytes = sum(part[0].nbytes for block in shard.model.blocks for part in block.attention.cache)
    num_bytes = sum(weight.data.nbytes for weight in [*projections, head])
    num_bytes += sequences * (known + new) * cached_bytes // shard.info.tokens_per_block
    per_token = 2 * sum(weight.out_features * weight.in_features for weight in projections)
    per_token += 4 * config.num_layers * config.num_heads * config.head_size * (known + (new + 1) / 2)
    return num_bytes, sequences * (new * per_token + 2 * head.out_features * head.in_features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--kernels", choices=["auto", "tuned", "reference"], default="auto")
    arguments = parser.parse_args()
    scale = FULL if torch.cuda.is_available() else TOY
    device = torch.device(scale.settings["device"])
    print(torch.cuda.get_device_name() if scale is FULL else "NO GPU: a toy on the CPU, whose figures mean nothing")
    bytes_per_second, operations_per_second = measure_limits(scale, device)
    torch.cuda.empty_cache()
    print(f"limits: {bytes_per_second / 1e9:,.0f} GB/s, {operations_per_second / 1e12:,.2f} TFLOP/s", flush=True)

    with tempfile.TemporaryDirectory() as directory:
        config = ModelConfig(write_checkpoint(Path(directory), scale.config, scale.dtype))
        started = time.perf_counter()
        shard = load(Path(directory), **scale.settings, **vars(arguments))
    info = shard.info
    print(
        f"loaded in {time.perf_counter() - started:.0f} s: {info.dtype}, {info.kernels} kernels, "
        f"{len(info.cuda_graphs)} graphs, fallbacks: {', '.join(info.fallbacks) or 'none'}\n"
    )
    print("| Load | Tokens/s | ms per step | Of the memory limit | Of the arithmetic limit |\n|---|---|---|---|---|")

    def report(name: str, seconds: float, sequences: int, known: int, new: int) -> None:
        num_bytes, operations = least_work(shard, config, sequences, known, new)
        shares = f"{num_bytes / seconds / bytes_per_second:.0%} | {operations / seconds / operations_per_second:.0%}"
        print(f"| {name} | {sequences * new / seconds:,.0f} | {1e3 * seconds:.2f} | {shares} |", flush=True)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [random.choices(range(info.vocab_size), k=length) for _ in range(count)]

    for count in STREAMS:
        streams = Streams(shard)
        for first in range(0, count, 16):
            streams.prefill(prompts(min(16, count - first), scale.prompt_tokens), scale.decode_steps + 16)
        seconds = median_seconds(streams.decode, device, scale.decode_steps)
        report(f"Decode, {count} at once", seconds, count, scale.prompt_tokens + scale.decode_steps // 2, 1)
    count, length = scale.prefill
    seconds = median_seconds(partial(lambda batch: Streams(shard).prefill(batch, 1), prompts(count, length)), device, 9)
    report(f"Prefill, {count} x {length} tokens", seconds, count, 0, length)


if __name__ == "__main__":
    main()
