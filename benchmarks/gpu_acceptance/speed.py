"""The job that times one shard's whole steps, sampling and reading back included, against the card's own limits."""

import argparse
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_acceptance.loads import LOADS, WARM_UP_STEPS, Load
from benchmarks.gpu_acceptance.results import check
from benchmarks.gpu_acceptance.scale import SCALE, synchronize
from benchmarks.gpu_acceptance.steps import Steps, run_ahead
from phalanx.internal import shard_pb2 as pb
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.dummy_weights import DummyWeights
from phalanx_shard.loader.loading import LoadedShard, assemble
from phalanx_shard.options import ShardOptions


def seconds_each(action: Callable[[], object]) -> float:
    """Ten at a time, so that launching and waiting hardly count."""
    times = []
    for _ in range(7):
        synchronize()
        started = time.perf_counter()
        for _ in range(10):
            action()
        synchronize()
        times.append((time.perf_counter() - started) / 10)
    return statistics.median(times)


def measure_limits() -> tuple[float, float]:
    """Bytes per second in a copy, read and written both, and operations per second in a large product."""
    source, target = torch.randint(256, (2, SCALE.copy_bytes), dtype=torch.uint8, device=SCALE.device)
    a, b = torch.randn(2, SCALE.product_size, SCALE.product_size, dtype=SCALE.dtype, device=SCALE.device)
    copy_seconds, product_seconds = seconds_each(lambda: target.copy_(source)), seconds_each(lambda: a @ b)
    return 2 * SCALE.copy_bytes / copy_seconds, 2 * SCALE.product_size**3 / product_seconds


def least_work(shard: LoadedShard, config: ModelConfig, load: Load) -> tuple[float, float]:
    """The bytes that an average step must read, and the operations that it must do."""
    projections, head = shard.model.projections, shard.model.head.table
    token_bytes = shard.model.cache.nbytes / (shard.info.num_blocks * shard.info.tokens_per_block)
    # Each sequence's cached tokens and new ones.
    spans = [(tokens + WARM_UP_STEPS + (load.steps - 1) / 2, 1) for tokens in load.contexts]
    spans += [(load.chunk_tokens * (load.chunks_per_prompt - 1) / 2, load.chunk_tokens)] * load.chunks
    num_bytes = sum(weight.nbytes for weight in [*projections, head]) + token_bytes * sum(map(sum, spans))
    per_token = 2 * sum(weight.out_features * weight.in_features for weight in projections)
    per_key = 4 * config.num_layers * config.num_heads * config.head_size
    operations = sum(new * (per_token + per_key * (cached + (new + 1) / 2)) for cached, new in spans)
    sampled_rows = len(load.contexts) + load.chunks / load.chunks_per_prompt
    return num_bytes, operations + sampled_rows * 2 * head.out_features * head.in_features


def start(settings: dict[str, Any]) -> tuple[LoadedShard, ModelConfig]:
    """With weights made in memory, since a checkpoint would cost writing and reading 16 GB."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "config.json").write_text(json.dumps(SCALE.config))
        limits = {"max_batch_total_tokens": SCALE.cache_tokens, "max_batch_prefill_tokens": SCALE.step_tokens}
        options = ShardOptions(model_path=directory, device=SCALE.device, **limits, **settings)
        config = ModelConfig.of(options)
        return assemble(options, Path(), config, DummyWeights(SCALE.dtype)), config


def step_seconds(shard: LoadedShard, load: Load) -> float:
    """The mean, from an idle device to an idle device, so that no stall is left out."""
    steps = Steps(load, shard.info.num_blocks)
    shard.runner.open(pb.Open(vocab_size=shard.info.vocab_size))
    run_ahead(shard.runner, steps.untimed)
    started = time.perf_counter()
    results = run_ahead(shard.runner, steps.timed)
    seconds = time.perf_counter() - started
    assert all(len(result.token_ids) >= len(load.contexts) for result in results), "a stream got no token"
    return seconds / len(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--batch-invariant", action="store_true", default=argparse.SUPPRESS)
    settings = vars(parser.parse_args())
    logging.basicConfig(level=logging.INFO)

    bytes_per_second, operations_per_second = measure_limits()
    torch.cuda.empty_cache()
    with check("The card's limits") as figures:
        figures.update(GB_per_second=bytes_per_second / 1e9, TFLOP_per_second=operations_per_second / 1e12)
    shard = None
    with check("The shard starts with no fallback") as figures:
        started = time.perf_counter()
        shard, config = start(settings)
        info = shard.info
        figures.update(seconds=time.perf_counter() - started, dtype=info.dtype, kernels=info.kernels)
        figures.update(graphs=len(info.cuda_graphs), cache_tokens=info.num_blocks * info.tokens_per_block)
        assert not info.fallbacks, f"it fell back from {', '.join(info.fallbacks)}, and is timed so"
    if shard is None:
        return
    for key, load in LOADS.items():
        with check(load.name) as figures:
            seconds = step_seconds(shard, load)
            num_bytes, operations = least_work(shard, config, load)
            figures.update(load.figures(key, seconds), memory_share=num_bytes / seconds / bytes_per_second)
            figures.update(arithmetic_share=operations / seconds / operations_per_second)


if __name__ == "__main__":
    main()
