"""The paged KV cache's layout, and the kernel that applies RoPE and writes a step's keys and values to it.

Each head of a block is cached as panels: keys with the tokens across and the head's width as depth, and values the
other way round. So attention's products run on the same tiles as the linear layers. In int8, the panels are followed
by a float32 scale for each token.
"""

from typing import NamedTuple

import torch

from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.kernels.cpu.jit import device_function, inlined
from phalanx_shard.kernels.cpu.memory import allocate
from phalanx_shard.kernels.cpu.pairs import narrow_row
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import (
    LANES,
    Bytes,
    Floats,
    Ints,
    floats_of,
    fma,
    halves_of,
    if_less,
    lane_max,
    lane_sum,
    larger,
    load_within,
    round_up,
    splat,
    store_within,
)
from phalanx_shard.kernels.cpu.tiles import FLOAT16, INT8, PAIRS, PANEL, write_element
from phalanx_shard.kernels.interface import AttentionSpec, KVCache

_SCALE_BYTES = TOKENS_PER_BLOCK * torch.float32.itemsize
_LARGEST_HALF = torch.finfo(torch.float16).max
_ROUNDER = 1.5 * 2**23  # a sum with this has no bits left for a fraction


def new_cache(spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> KVCache:
    # In bfloat16, pairs run along the depth of each product: the head's width for keys, the tokens for values.
    pair, dtype = (2, torch.int32) if dtype == torch.bfloat16 else (1, dtype)
    keys = TOKENS_PER_BLOCK * -(-spec.head_size // pair)
    values = TOKENS_PER_BLOCK // pair * -(-spec.head_size // PANEL) * PANEL
    scales = _SCALE_BYTES if dtype == torch.int8 else 0
    return KVCache(*(allocate((num_blocks, spec.num_kv_heads, count + scales), dtype) for count in (keys, values)))


class Paging(NamedTuple):
    """One layer's cache, and where the batch's rows lie in it."""

    keys: Bytes
    values: Bytes
    storage: int
    key_bytes: int  # per head and block, scales included
    value_bytes: int
    num_kv_heads: int
    head_size: int
    positions: Ints
    sequence_of_row: Ints
    block_table: Ints
    table_width: int


@device_function
def block_of(paging: Paging, row: int, position: int, head: int) -> tuple[Bytes, Bytes]:
    """One head's keys and values in the block that holds this position of the row's sequence."""
    block = paging.block_table[paging.sequence_of_row[row] * paging.table_width + position // TOKENS_PER_BLOCK]
    index = block * paging.num_kv_heads + head
    return paging.keys + index * paging.key_bytes, paging.values + index * paging.value_bytes


@device_function
def scales_of(paging: Paging, row: int, position: int, head: int) -> tuple[Floats, Floats]:
    """In int8, where the scales of this position's key and value are. Those of the rest of its block follow."""
    (keys, values), slot = block_of(paging, row, position, head), position % TOKENS_PER_BLOCK
    key_scales, value_scales = keys + (paging.key_bytes - _SCALE_BYTES), values + (paging.value_bytes - _SCALE_BYTES)
    return floats_of(key_scales) + slot, floats_of(value_scales) + slot


class RotateArguments(NamedTuple):
    qkv: Matrix
    rotary: Matrix
    paging: Paging
    first_query_head: Ints  # of each KV head, and then the number of query heads
    columns: int  # which share out the KV heads


def rotate_and_cache(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    qkv, rotary, paging, first_query_head, columns = arguments(RotateArguments, address)
    size, heads = paging.head_size, paging.num_kv_heads
    for head in range(column * heads // columns, (column + 1) * heads // columns):
        for row in range(first, end):  # these write to the same cache lines
            source, position = row_of(qkv, row), paging.positions[row]
            key = source + (first_query_head[heads] + head) * size
            value, slot = key + heads * size, position % TOKENS_PER_BLOCK
            for query_head in range(first_query_head[head], first_query_head[head + 1]):
                _rotate(source + query_head * size, row_of(rotary, position), rotary.width // 2)
            _rotate(key, row_of(rotary, position), rotary.width // 2)
            keys, values = block_of(paging, row, position, head)
            if paging.storage == PAIRS:
                is_last = row + 1 == rows or paging.sequence_of_row[row + 1] != paging.sequence_of_row[row]
                _write_pairs(key, value, size, slot, is_last, keys, values)
                continue
            if paging.storage == INT8:
                key_scale, value_scale = scales_of(paging, row, position, head)
                key_scale[0], value_scale[0] = _quantize(key, size), _quantize(value, size)
            elif paging.storage == FLOAT16:
                _saturate(key, size)
                _saturate(value, size)
            _write(key, value, size, slot, paging.storage, keys, values)


@device_function
def _rotate(head: Floats, cos_sin: Floats, half: int) -> None:
    for index in range(0, half, LANES):
        cos, sin = load_within(cos_sin, index, half, 0.0), load_within(cos_sin + half, index, half, 0.0)
        low, high = load_within(head, index, half, 0.0), load_within(head + half, index, half, 0.0)
        store_within(head, index, half, low * cos - high * sin)
        store_within(head + half, index, half, high * cos + low * sin)


@device_function
def _saturate(head: Floats, size: int) -> None:
    """An infinity in the cache would make NaN of every later token. A NaN stays one."""
    for index in range(0, size, LANES):
        values = larger(load_within(head, index, size, 0.0), splat(-_LARGEST_HALF))
        store_within(head, index, size, if_less(_LARGEST_HALF, values, _LARGEST_HALF, values))


@device_function
def _quantize(head: Floats, size: int) -> float:
    """Replace the head by its codes, and return their scale."""
    peaks, zeros = splat(1e-30), splat(0.0)  # the peaks pass over a NaN, and the zeros do not
    for index in range(0, size, LANES):
        values = load_within(head, index, size, 0.0)
        peaks, zeros = larger(larger(peaks, values), 0.0 - values), fma(values, 0.0, zeros)
    scale: float = (lane_max(peaks) + lane_sum(zeros)) / 127
    for index in range(0, size, LANES):
        store_within(head, index, size, load_within(head, index, size, 0.0) / scale + _ROUNDER - _ROUNDER)
    return scale


@inlined
def _write(key: Floats, value: Floats, size: int, slot: int, storage: int, keys: Bytes, values: Bytes) -> None:
    for index in range(size):
        write_element(keys, (slot // PANEL * size + index) * PANEL + slot % PANEL, storage, key[index])
    for start in range(0, size, PANEL):
        for index in range(min(PANEL, size - start)):
            write_element(values, start * TOKENS_PER_BLOCK + slot * PANEL + index, storage, value[start + index])


@device_function
def _write_pairs(key: Floats, value: Floats, size: int, slot: int, is_last: bool, keys: Bytes, values: Bytes) -> None:
    """A block is one panel wide here. Overwrites the key and the value."""
    narrow_row(key, size, key)
    narrow_row(value, size, value)
    for index in range(round_up(size, 2)):
        halves_of(keys)[2 * (index // 2 * PANEL + slot) + index % 2] = halves_of(key)[index]
    for index in range(size):
        word = halves_of(values) + (index // PANEL * TOKENS_PER_BLOCK + slot // 2 * 2) * PANEL + 2 * (index % PANEL)
        word[slot % 2] = halves_of(value)[index]
        if is_last and slot % 2 == 0:  # the other half will be read, and even 0 * NaN would spoil the sum
            word[1] = 0
