"""The job that times attention and the Triton GEMM with other tiles and pipeline stages than the defaults."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice, product
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.gpu_acceptance.results import SkippedError, check
from benchmarks.gpu_acceptance.scale import FULL, SCALE
from tests.support import triton_interpreter

if SCALE is not FULL:
    triton_interpreter.switch_on()  # before any kernel is defined

import triton.testing

from phalanx.internal.protocol import blocks_for
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.cuda import attention_tiles, linear
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.interface import AttentionSpec, PackedWeight

DEVICE = torch.device(SCALE.device)
Run = Callable[[], object]


class Trial(NamedTuple):
    case: str
    tile: Any
    is_default: bool
    prepare: Callable[[Any], Run]  # takes the tile


def attention_run(spans: list[tuple[int, int]], size: str, tile: attention_tiles.AttentionTile) -> Run:
    """Each span is a sequence's cached tokens and its new ones."""
    heads, kv_heads = SCALE.config["num_attention_heads"], SCALE.config["num_key_value_heads"]
    head_size, blocks = SCALE.config["hidden_size"] // heads, count()
    spec = AttentionSpec(head_size, tuple(head * kv_heads // heads for head in range(heads)), head_size**-0.5)
    chunks = [Chunk([0] * new, cached, list(islice(blocks, blocks_for(cached + new)))) for cached, new in spans]
    kernels = CudaKernels(DEVICE, SCALE.dtype)
    kernels.attention.tiling = replace(default_tiling(), **{size: tile})
    cache = kernels.new_cache(spec, next(blocks), SCALE.dtype)
    for part in cache:
        part.normal_()
    batch = kernels.plan_attention(cache, spec, Batch.of(chunks, DEVICE))
    queries = torch.randn(len(batch.positions), heads * head_size, dtype=SCALE.dtype, device=DEVICE)
    return partial(kernels.attend, queries, cache, spec, batch)


def product_run(rows: int, is_int8: bool, tile: linear.Tile) -> Run:
    """The MLP's down projection, which has the fewest outputs to share among programs."""
    shape = SCALE.config["hidden_size"], SCALE.config["intermediate_size"]
    data = torch.randn(shape, device=DEVICE).to(torch.int8 if is_int8 else SCALE.dtype)
    weight = PackedWeight(data, None, *shape, torch.ones(shape[0], device=DEVICE) if is_int8 else None)
    x = torch.randn(rows, shape[1], dtype=SCALE.dtype, device=DEVICE)

    def run() -> object:
        with mock.patch.object(linear, "tile_for", lambda *_: tile):
            return linear.linear(x, weight, not is_int8, 1)

    return run


def default_tiling() -> attention_tiles.Tiling:
    return attention_tiles.tiling_for(attention_tiles.Chip.of(DEVICE))


def variations(case: str, default: Any, prepare: Callable[[Any], Run], **choices: tuple[int, ...]) -> Iterator[Trial]:
    """The default, and the tiles that differ from it in one field. The interpreter gets only one of those."""
    change = getattr(default, "_replace", None) or partial(replace, default)
    tiles = [default, *(change(**{field: value}) for field, values in choices.items() for value in values)]
    for tile in islice(dict.fromkeys(tiles), None if SCALE is FULL else 2):
        yield Trial(case, tile, tile == default, prepare)


def trials() -> Iterator[Trial]:
    tiling, (_, some, many), prompt = default_tiling(), SCALE.streams, SCALE.step_tokens // 4
    decodes = {
        f"{some} short contexts and a long one": [(SCALE.short_tokens, 1)] * some + [(SCALE.long_tokens, 1)],
        f"{many} x {SCALE.usual_tokens:,} tokens": [(SCALE.usual_tokens, 1)] * many,
    }
    for name, spans in decodes.items():
        choices = {"lanes": (64,), "warps": (2, 8), "stages": (3, 7), "programs_per_multiprocessor": (2, 4, 16)}
        yield from variations(
            f"Decode attention, {name}", tiling.small, partial(attention_run, spans, "small"), **choices
        )
    for cached in (0, SCALE.long_tokens - prompt):
        prepare = partial(attention_run, [(cached, prompt)], "large")
        choices = {"lanes": (64, 256), "warps": (4,), "stages": (3, 7), "programs_per_multiprocessor": (1, 4)}
        yield from variations(f"Prefill attention, {prompt:,} after {cached:,}", tiling.large, prepare, **choices)
    for is_int8, rows in product((False, True), (1, some, many, SCALE.step_tokens) if SCALE is FULL else (1,)):
        tile = linear.tile_for(rows, SCALE.dtype.itemsize, batch_invariant=not is_int8)
        choices = {name: (getattr(tile, name) // 2, getattr(tile, name) * 2) for name in ("outputs", "depth")}
        choices |= {"warps": (4, 8), "stages": (tile.stages - 1, tile.stages + 1)}
        case = f"{'int8' if is_int8 else 'Batch-invariant'} GEMM, {rows:,} rows"
        yield from variations(case, tile, partial(product_run, rows, is_int8), **choices)


def fill_compile_cache(trial: Trial) -> None:
    with suppress(Exception):  # the timed run reports it
        trial.prepare(trial.tile)()


def microseconds(run: Run) -> float:
    if SCALE is FULL:
        return 1e3 * triton.testing.do_bench_cudagraph(run, rep=5, return_mode="median")
    started = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - started)


def main() -> None:
    chosen = list(trials())
    if SCALE is FULL:  # one core would take minutes
        workers = min(len(os.sched_getaffinity(0)), 12)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(fill_compile_cache, chosen))
    for trial in chosen:
        with check(f"{trial.case}: {trial.tile}") as figures:
            try:
                took = microseconds(trial.prepare(trial.tile))
            except triton.OutOfResources:
                if trial.is_default:
                    raise
                raise SkippedError("the tile does not fit this GPU") from None
            figures.update(case=trial.case, tile=str(trial.tile), is_default=trial.is_default, microseconds=took)


if __name__ == "__main__":
    main()
