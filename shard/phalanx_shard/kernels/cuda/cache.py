"""The paged KV cache's layout, and the kernel that applies RoPE and writes a step's keys and values to it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import AttentionSpec, KVCache

_BLOCK = tl.constexpr(TOKENS_PER_BLOCK)
_ELEMENTS_PER_PROGRAM = 1024
_SCALE_BYTES = tl.constexpr(torch.float32.itemsize)
_LARGEST_HALF = tl.constexpr(torch.finfo(torch.float16).max)


def allocate(spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device) -> KVCache:
    """A head's tokens in a block are adjacent, since a program of attention reads one head. Their scales follow."""
    width = spec.head_size + (torch.float32.itemsize if dtype == torch.int8 else 0)
    widths = (width, 0 if spec.latent_size else width)  # a latent is read from its key
    shapes = ((num_blocks, spec.num_cached_heads, TOKENS_PER_BLOCK * each) for each in widths)
    return KVCache(*(torch.empty(shape, dtype=dtype, device=device) for shape in shapes))


@triton.jit
def slot_offsets(
    part: tl.tensor,
    blocks: tl.tensor,
    position: tl.tensor,
    valid: tl.tensor,
    kv_head: tl.tensor,
    block_stride: int,
    HEAD_SIZE: tl.constexpr,
) -> tl.tuple:
    """Where a head of a token starts in `part`, the keys or the values, and where its scale would be.

    `blocks` is its sequence's row of the table.
    """
    WIDTH: tl.constexpr = HEAD_SIZE + (_SCALE_BYTES if part.dtype.element_ty == tl.int8 else 0)
    block, slot = tl.load(blocks + position // _BLOCK, valid, other=0).to(tl.int64), position % _BLOCK
    start = block * block_stride + kv_head * (_BLOCK * WIDTH)
    return start + slot * HEAD_SIZE, start + _BLOCK * HEAD_SIZE + slot * _SCALE_BYTES


@triton.jit
def _as_floats(pointers: tl.tensor) -> tl.tensor:
    return pointers.to(tl.pointer_type(tl.float32))


@triton.jit
def read_heads(
    part: tl.tensor, slots: tl.tensor, readable: tl.tensor, scale_slots: tl.tensor, written: tl.tensor
) -> tl.tensor:
    """[tokens, dims], with zeros where they are not readable."""
    heads = tl.load(part + slots, readable, other=0)
    if part.dtype.element_ty == tl.int8:
        heads = heads.to(tl.float32) * tl.load(_as_floats(part + scale_slots), written, other=0)[:, None]
    return heads


def rotate_and_cache(qkv: Tensor, rotary: Tensor | None, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Tensor:
    # Not in place: a thread could then overwrite an element before the thread of its partner had read it.
    queries = qkv.new_empty(len(qkv), spec.num_query_heads * spec.head_size)
    dims = triton.next_power_of_2(spec.head_size)
    heads = max(_ELEMENTS_PER_PROGRAM // dims, 1)
    all_heads = spec.num_query_heads + spec.num_written_heads * (1 if spec.latent_size else 2)
    grid = (len(qkv), triton.cdiv(all_heads, heads))
    _rotate_and_cache[grid](
        qkv,
        qkv.stride(0),
        rotary,
        queries,
        cache.keys.stride(0),
        cache.keys,
        cache.keys if spec.latent_size else cache.values,
        batch.positions,
        batch.rotary_rows,
        batch.sequence_of_row,
        batch.block_table,
        batch.block_table.stride(0),
        QUERY_HEADS=spec.num_query_heads,
        KV_HEADS=spec.num_written_heads,
        ALL_HEADS=all_heads,
        HEAD_SIZE=spec.head_size,
        ROTATED=0 if rotary is None else rotary.shape[1],
        HEADS=heads,
        DIMS=dims,
    )
    return queries


@triton.jit(do_not_specialize=["positions", "rotary_rows", "sequence_of_row", "block_table", "table_stride"])
def _rotate_and_cache(
    qkv: tl.tensor,
    qkv_stride: int,
    rotary: tl.tensor,
    queries: tl.tensor,
    block_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    rotary_rows: tl.tensor,
    sequence_of_row: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A program takes HEADS of one row's heads, whichever of query, key and value they are."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    inside = (heads < ALL_HEADS) & (dims < HEAD_SIZE)
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    position = tl.load(positions + row)

    qkv += row * qkv_stride + heads * HEAD_SIZE
    x = tl.load(qkv + dims, inside)
    if rotary is not None:
        HALF: tl.constexpr = ROTATED // 2
        turns = ~is_value & (dims < ROTATED)
        partner = tl.load(qkv + (dims + HALF) % ROTATED, turns).to(tl.float32)
        cosines = rotary + tl.load(rotary_rows + row).to(tl.int64) * ROTATED + dims % HALF
        cos, sin = tl.load(cosines), tl.load(cosines + HALF)
        turned = x.to(tl.float32) * cos + partner * tl.where(dims < HALF, -sin, sin)
        x = tl.where(turns, turned.to(x.dtype), x)

    blocks = block_table + tl.load(sequence_of_row + row).to(tl.int64) * table_stride
    kv_heads = heads - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0)
    starts, scale_slots = slot_offsets(keys, blocks, position, True, kv_heads, block_stride, HEAD_SIZE)
    tl.store(queries + (row * QUERY_HEADS + heads) * HEAD_SIZE + dims, x, inside & is_query)
    if keys.dtype.element_ty == tl.int8:
        x = tl.where(inside, x.to(tl.float32), 0.0)
        # The largest would pass over a NaN, and the sum does not.
        scales = (tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0, 1))[:, None] / 127
        tl.store(_as_floats(keys + scale_slots), scales, ~is_query & ~is_value)
        tl.store(_as_floats(values + scale_slots), scales, is_value & (heads < ALL_HEADS))
        x = tl.floor(x / scales + 0.5)
    elif keys.dtype.element_ty == tl.float16 and x.dtype != tl.float16:
        x = x.to(tl.float32)
        x = tl.where(x > _LARGEST_HALF, _LARGEST_HALF, tl.where(x < -_LARGEST_HALF, -_LARGEST_HALF, x))
    tl.store(keys + starts + dims, x, inside & ~is_query & ~is_value)
    tl.store(values + starts + dims, x, inside & is_value)
