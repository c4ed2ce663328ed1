"""Paged attention over a flat batch, with an online softmax and split-KV, as in FlashAttention and Flash-Decoding.

A program takes a *tile*: some adjacent tokens of one sequence, times the query heads of one KV head, so that those
share each key that is read. Sequences with few rows get one small tile each, and the others get large tiles in a
second launch. Which is which is decided on the device. When that makes too few programs to fill the GPU, each tile's
keys are divided into *splits*, whose results a last launch merges.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.cuda.cache import slot_offset
from phalanx_shard.kernels.interface import AttentionSpec, KVCache

_MAX_SPLITS = 64
_LOG2_E = tl.constexpr(math.log2(math.e))


class HeadGroups(NamedTuple):
    first_query_head: Tensor  # [KV heads + 1], on the device
    largest: int


class _Tile(NamedTuple):
    lanes: int  # (token, query head) pairs
    keys: int  # per turn of the loop
    warps: int
    least_split_keys: int  # fewer would not pay for writing and merging a result
    programs_per_multiprocessor: int  # that splitting aims for


def _tiles(dims: int, itemsize: int, group: int) -> tuple[_Tile, _Tile]:
    """The small and the large tile. Keys and values take at most 32 KB a turn, and sums at most 64 registers."""
    keys = min(max(16384 // (dims * itemsize), 16), 64)
    lanes = 128 if dims <= 128 else 64
    if itemsize == 4:  # exact float32 products do not use the tensor cores, and need many registers
        lanes, keys = 32, 16
    least_lanes = max(triton.next_power_of_2(group), 16)
    return _Tile(least_lanes, keys, 4, 128, 8), _Tile(max(lanes, least_lanes), keys, 8, 512, 2)


def attend(
    queries: Tensor, cache: KVCache, spec: AttentionSpec, batch: Batch, groups: HeadGroups, multiprocessors: int
) -> Tensor:
    rows, (sequences, table_width) = len(queries), batch.block_table.shape
    dims = max(triton.next_power_of_2(spec.head_size), 16)
    small, large = _tiles(dims, max(queries.itemsize, cache.keys.itemsize), groups.largest)
    small_tokens, large_tokens = small.lanes // groups.largest, large.lanes // groups.largest
    launches = [(small, False, sequences)]
    if rows - sequences >= small_tokens:  # otherwise none can outgrow a small tile, as every sequence has a row
        launches.append((large, True, sequences + triton.cdiv(rows, large_tokens)))

    main = launches[-1][0]
    busy_programs = (sequences + (rows - sequences) // large_tokens) * spec.num_kv_heads
    most_keys = min(table_width * TOKENS_PER_BLOCK, spec.window or 2**31)
    wanted_splits = multiprocessors * main.programs_per_multiprocessor // busy_programs
    splits = max(min(wanted_splits, triton.cdiv(most_keys, main.least_split_keys), _MAX_SPLITS), 1)

    y = queries.new_empty(queries.shape)
    parts_shape = (rows, spec.num_query_heads, splits) if splits > 1 else (1,)
    parts = queries.new_empty((*parts_shape, spec.head_size), dtype=torch.float32)
    log_masses = queries.new_empty(parts_shape, dtype=torch.float32)
    for tile, is_large, tiles in launches:
        _attend[(tiles * spec.num_kv_heads, splits)](
            queries,
            queries.stride(0),
            cache.keys,
            cache.values,
            groups.first_query_head,
            spec.alibi_slopes,
            batch.positions,
            batch.sequence_of_row,
            batch.first_rows,
            batch.block_table,
            batch.block_table.stride(0),
            sequences,
            y,
            parts,
            log_masses,
            SCALE=float(spec.scale),
            SOFT_CAP=float(spec.soft_cap),
            WINDOW=spec.window,
            QUERY_HEADS=spec.num_query_heads,
            KV_HEADS=spec.num_kv_heads,
            GROUP=groups.largest,
            HEAD_SIZE=spec.head_size,
            DIMS=dims,
            LARGE=is_large,
            SMALL_TOKENS=small_tokens,
            LANES=tile.lanes,
            KEYS=tile.keys,
            LEAST_SPLIT_KEYS=tile.least_split_keys,
            num_warps=tile.warps,
            num_stages=3,
        )
    if splits > 1:
        _merge[(rows * spec.num_query_heads,)](
            parts, log_masses, y, splits, spec.head_size, dims, _MAX_SPLITS, num_warps=max(dims // 32, 1)
        )
    return y


@triton.jit(
    do_not_specialize=["positions", "sequence_of_row", "first_rows", "block_table", "table_stride", "sequences"]
)
def _attend(
    queries: tl.tensor,
    query_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    first_query_head: tl.tensor,
    alibi_slopes: tl.tensor,
    positions: tl.tensor,
    sequence_of_row: tl.tensor,
    first_rows: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    sequences: int,
    y: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    LARGE: tl.constexpr,
    SMALL_TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_SPLIT_KEYS: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = LANES // GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they start first
    kv_head, split, splits = program % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    sequence, first_row, tokens, sequence_rows = _find_tile(
        program // KV_HEADS, sequences, sequence_of_row, first_rows, TOKENS
    )
    if (tokens <= 0) | ((sequence_rows > SMALL_TOKENS) != LARGE):
        return

    lanes, dims = tl.arange(0, LANES), tl.arange(0, DIMS)[None, :]
    rows = (first_row + lanes // GROUP).to(tl.int64)
    heads = tl.load(first_query_head + kv_head) + lanes % GROUP
    is_lane = (lanes // GROUP < tokens) & (heads < tl.load(first_query_head + kv_head + 1))
    is_element = is_lane[:, None] & (dims < HEAD_SIZE)
    results = rows * QUERY_HEADS + heads

    first_position = tl.load(positions + first_row)
    query_positions = (first_position + lanes // GROUP)[:, None]
    start, end = _keys_of_split(first_position, tokens, split, splits, WINDOW, KEYS, LEAST_SPLIT_KEYS)
    if start >= end:  # never the first split
        tl.store(log_masses + results * splits + split, -float("inf"), is_lane)
        return

    q = tl.load(queries + (rows * query_stride + heads * HEAD_SIZE)[:, None] + dims, is_element, other=0)
    if alibi_slopes is not None:
        slopes = tl.load(alibi_slopes + heads, is_lane, other=0)[:, None] * _LOG2_E
    blocks = block_table + sequence.to(tl.int64) * table_stride

    # Scores are in powers of two. The peak starts finite, so that a lane that has seen no key has mass 0, not NaN.
    peak = tl.full((LANES,), -1e30, tl.float32)
    mass = tl.zeros((LANES,), tl.float32)
    sums = tl.zeros((LANES, DIMS), tl.float32)
    for first_key in range(start, end, KEYS):
        key_positions = tl.multiple_of(first_key, KEYS) + tl.arange(0, KEYS)
        # Slots past the end may hold NaN, which a weight of 0 would not cancel. They are not read.
        written = key_positions < end
        slots = slot_offset(blocks, key_positions, written, kv_head, KV_HEADS, HEAD_SIZE)[:, None] + dims
        readable = written[:, None] & (dims < HEAD_SIZE)
        k = tl.load(keys + slots, readable, other=0).to(q.dtype)
        v = tl.load(values + slots, readable, other=0).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFT_CAP > 0:  # tanh(u) is 2 sigmoid(2u) - 1
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP * _LOG2_E)
        else:
            scores *= SCALE * _LOG2_E
        if alibi_slopes is not None:
            scores -= slopes * (query_positions - key_positions[None, :])
        visible = key_positions[None, :] <= query_positions
        if WINDOW > 0:
            visible &= key_positions[None, :] > query_positions - WINDOW
        scores = tl.where(visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), v, sums * decay[:, None], input_precision="ieee")
        peak = new_peak

    sums /= tl.where(mass == 0, 1.0, mass)[:, None]
    if splits == 1:
        tl.store(y + results[:, None] * HEAD_SIZE + dims, sums, is_element)
    else:
        tl.store(parts + (results * splits + split)[:, None] * HEAD_SIZE + dims, sums, is_element)
        tl.store(log_masses + results * splits + split, peak + tl.log2(mass), is_lane)


@triton.jit
def _find_tile(
    tile: tl.tensor, sequences: int, sequence_of_row: tl.tensor, first_rows: tl.tensor, TOKENS: tl.constexpr
) -> tl.tuple:
    """A tile's sequence, first row and number of tokens (0 or less if it is spare), and that sequence's row count.

    Tile i < sequences is the first of sequence i. Each further one belongs to a row that is a multiple of TOKENS:
    a sequence's nth such row gives its (n + 1)th tile. A sequence with n + 1 tiles has at least n such rows.
    """
    is_further = tile >= sequences
    anchor = (tile - sequences) * TOKENS
    sequence = tl.where(is_further, tl.load(sequence_of_row + anchor, is_further, other=0), tile)
    start, end = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1)
    first_row = start + tl.where(is_further, (anchor - start) // TOKENS + 1, 0) * TOKENS
    return sequence, first_row, tl.minimum(end - first_row, TOKENS), end - start


@triton.jit
def _keys_of_split(
    first_position: tl.tensor,
    tokens: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_SPLIT_KEYS: tl.constexpr,
) -> tl.tuple:
    """The range of positions that a split of a tile reads.

    Splits meet at multiples of KEYS, so only the last has a partial turn, whose excess the causal mask hides.
    """
    start, end = 0, first_position + tokens
    if WINDOW > 0:
        start = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS
    share = tl.maximum(tl.cdiv(end - start, splits * KEYS) * KEYS, LEAST_SPLIT_KEYS)
    return start + split * share, tl.minimum(start + (split + 1) * share, end)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_masses: tl.tensor,
    y: tl.tensor,
    splits: int,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """A program takes one head of one row, and averages its splits by their masses."""
    result = tl.program_id(0).to(tl.int64)
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, DIMS)
    entries = result * splits + split
    log_mass = tl.load(log_masses + entries, split < splits, other=-float("inf"))
    written = (log_mass != -float("inf"))[:, None] & (dims < HEAD_SIZE)[None, :]
    means = tl.load(parts + entries[:, None] * HEAD_SIZE + dims[None, :], written, other=0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    tl.store(y + result * HEAD_SIZE + dims, tl.sum(means * weights[:, None], 0) / tl.sum(weights), dims < HEAD_SIZE)
