"""Paged attention over a flat batch, for prefill and decode alike: what is launched, and with how much scratch memory.

Sequences with few rows get one small tile each, and the others get large tiles. Each size of tile has a work list
(`attention_work`), a launch that works through it, and one that folds the contexts that it split
(`attention_kernels`). The launches depend only on the batch's shapes and its `max_query_tokens`.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.cuda.attention_kernels import attend_items, fold_parts
from phalanx_shard.kernels.cuda.attention_tiles import AttentionTile, Chip, Tiling, tiling_for
from phalanx_shard.kernels.cuda.attention_work import WorkList, list_work
from phalanx_shard.kernels.interface import AttentionSpec, KVCache

_ELEMENTS_PER_FOLDING_PROGRAM = 512


class Launch(NamedTuple):
    tile: AttentionTile
    programs: int  # for each KV head
    work: WorkList


class AttentionPlan(NamedTuple):
    tiling: Tiling
    dims: int  # the size of a value, padded
    max_parts: int
    launches: list[Launch]


class TritonAttention:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.chip = Chip.of(device)
        self.tiling: Tiling | None = None  # a benchmark may set one, in place of the chip's
        self._first_query_heads: dict[tuple[int, ...], Tensor] = {}

    def prepare(self, spec: AttentionSpec) -> None:
        """Upload what a forward pass will need. It is never replaced, since a graph may hold its address."""
        if spec.group_starts not in self._first_query_heads:
            starts = torch.tensor(spec.group_starts, dtype=torch.int32, device=self._device)
            self._first_query_heads[spec.group_starts] = starts

    def planned(self, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Batch:
        key = _plan_key(cache, spec, batch)
        if key in batch.attention_plans:
            return batch
        return replace(batch, attention_plans={**batch.attention_plans, key: self.plan(cache, spec, batch)})

    def plan(self, cache: KVCache, spec: AttentionSpec, batch: Batch) -> AttentionPlan:
        rows, (sequences, table_width), group = len(batch.positions), batch.block_table.shape, spec.largest_group
        dims, itemsize = (
            max(triton.next_power_of_2(spec.value_size), 16),
            max(self._dtype.itemsize, cache.keys.itemsize),
        )
        tiling = (self.tiling or tiling_for(self.chip)).fitted(dims, itemsize, group)
        segments = triton.cdiv(table_width * TOKENS_PER_BLOCK, tiling.segment_keys)  # no context has more
        part_bytes = spec.num_query_heads * (spec.value_size + 2) * torch.float32.itemsize
        max_parts = max(min(rows * segments, tiling.scratch_bytes // part_bytes), 1)

        def launch(tile: AttentionTile, lengths: range, usual_tiles: int) -> Launch:
            shares = triton.cdiv(self.chip.multiprocessors * tile.programs_per_multiprocessor, spec.num_kv_heads)
            work = list_work(batch, lengths, tile.lanes // group, spec.window, tiling.segment_keys, shares, max_parts)
            # Any number of programs gets through the list. A grid for the longest list would be mostly idle ones.
            return Launch(tile, usual_tiles + min(shares, rows * segments - usual_tiles), work)

        long = tiling.small.lanes // group + 1
        launches = [launch(tiling.small, range(1, long), min(sequences, rows))]
        if batch.max_query_tokens >= long:
            launches.append(launch(tiling.large, range(long, rows + 1), triton.cdiv(rows, tiling.large.lanes // group)))
        return AttentionPlan(tiling, dims, max_parts, launches)

    def attend(self, queries: Tensor, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Tensor:
        plan: AttentionPlan = batch.attention_plans.get(_plan_key(cache, spec, batch)) or self.plan(cache, spec, batch)
        heads, folded_heads = spec.num_query_heads, max(_ELEMENTS_PER_FOLDING_PROGRAM // plan.dims, 1)
        folding_grid = (min(len(queries), self.chip.multiprocessors), -(-heads // folded_heads))
        y = queries.new_empty(len(queries), heads * spec.value_size)
        rotated = spec.head_size - spec.value_size  # what a key has besides its latent
        part_weights = queries.new_empty((plan.max_parts, heads, 2), dtype=torch.float32)  # the peak and the mass
        part_sums = queries.new_empty((plan.max_parts, heads, spec.value_size), dtype=torch.float32)
        for tile, programs, work in plan.launches:
            attend_items[(programs * spec.num_kv_heads,)](
                queries,
                queries.stride(0),
                cache.keys.stride(0),
                cache.keys,
                None if spec.latent_size else cache.values,
                self._first_query_heads[spec.group_starts],
                spec.alibi_slopes,
                batch.last_seen,
                spec.sinks,
                spec.distance_bias,
                batch.block_table,
                batch.block_table.stride(0),
                work.counts,
                work.items,
                part_weights,
                part_sums,
                y,
                SCALE=float(spec.scale),
                SOFT_CAP=float(spec.soft_cap),
                WINDOW=spec.window,
                BIAS_REACH=0 if spec.distance_bias is None else spec.distance_bias.shape[1] // 2,
                QUERY_HEADS=heads,
                KV_HEADS=spec.num_kv_heads,
                GROUP=spec.largest_group,
                HEAD_SIZE=spec.head_size,
                DIMS=plan.dims,
                ROTATED=rotated,
                ROTATED_DIMS=max(triton.next_power_of_2(rotated), 16),
                LANES=tile.lanes,
                KEYS=plan.tiling.keys,
                SEGMENT_KEYS=plan.tiling.segment_keys,
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=False,
            )
            fold_parts[folding_grid](
                work.counts,
                work.split_rows,
                spec.sinks,
                part_weights,
                part_sums,
                y,
                QUERY_HEADS=heads,
                HEAD_SIZE=spec.value_size,
                DIMS=plan.dims,
                HEADS=folded_heads,
                enable_fp_fusion=False,
            )
        return y


def _plan_key(cache: KVCache, spec: AttentionSpec, batch: Batch) -> tuple[object, ...]:
    """All that a plan takes from a layer."""
    return spec.group_starts, spec.value_size, spec.window, cache.keys.dtype, id(batch.last_seen)
