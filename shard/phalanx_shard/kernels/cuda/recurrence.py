"""Recurrent layers: a causal convolution and the gated delta rule.

A program keeps its part of one sequence's state in registers, and goes token by token, in prefill as in decode. So a
state's bits do not depend on where a chunk ends, and a prompt's tokens do not run in parallel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.internal.protocol import NULL_BLOCK, TOKENS_PER_BLOCK
from phalanx_shard.execution.batch import CONTINUES, SAVES, Batch
from phalanx_shard.kernels.interface import L2_NORM_EPS, DeltaSpec

_BLOCK, _NULL = tl.constexpr(TOKENS_PER_BLOCK), tl.constexpr(NULL_BLOCK)
_CONTINUES, _SAVES, _L2_NORM_EPS = tl.constexpr(CONTINUES), tl.constexpr(SAVES), tl.constexpr(L2_NORM_EPS)
_CHANNELS_PER_PROGRAM = 128
_BATCH = ["first_rows", "positions", "flags", "block_table", "table_stride", "rows"]


def _batch(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int]:
    table = batch.block_table
    return batch.first_rows, batch.positions, batch.state_flags, table, table.stride(0), len(batch.positions)


@triton.jit
def _run_of(first_rows: tl.tensor, flags: tl.tensor, rows: int) -> tl.tuple:
    """The range of this program's rows, which may be empty. A decode graph presents every row as a sequence."""
    first, end = tl.load(first_rows + tl.program_id(0)), tl.load(first_rows + tl.program_id(0) + 1)
    while (tl.load(flags + end, end < rows, other=0) & _CONTINUES) != 0:
        end += 1
    return first, tl.where((tl.load(flags + first, first < end, other=0) & _CONTINUES) == 0, end, first)


@triton.jit
def _saved_to(blocks: tl.tensor, position: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.load(blocks + position // _BLOCK, (flags & _SAVES) != 0, other=_NULL).to(tl.int64)


def convolve(x: Tensor, filters: Tensor, states: Tensor, batch: Batch) -> Tensor:
    (taps, width), y = filters.shape, torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _convolve[len(batch.block_table), triton.cdiv(width, _CHANNELS_PER_PROGRAM)](
        x,
        x.stride(0),
        filters,
        states,
        y,
        *_batch(batch),
        WIDTH=width,
        TAPS=taps,
        SLOTS=triton.next_power_of_2(taps),
        CHANNELS=_CHANNELS_PER_PROGRAM,
        num_warps=1,
    )
    return y


@triton.jit(do_not_specialize=_BATCH)
def _convolve(
    x: tl.tensor,
    x_stride: int,
    filters: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    first_rows: tl.tensor,
    positions: tl.tensor,
    flags: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    rows: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The latest inputs are a ring, in which a position's slot is that position modulo TAPS."""
    first, end = _run_of(first_rows, flags, rows)
    channels, slots = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :], tl.arange(0, SLOTS)[:, None]
    inside, blocks = channels < WIDTH, block_table + tl.program_id(0).to(tl.int64) * table_stride
    is_slot, position = inside & (slots < TAPS), tl.load(positions + first, first < end, other=0)
    state = tl.load(blocks + tl.maximum(position - 1, 0) // _BLOCK).to(tl.int64)
    taps = (slots + TAPS - 1 - position % TAPS) % TAPS  # the last is this position's, and the state has the others
    is_kept = is_slot & (taps < TAPS - 1) & (position > 0)
    ring = tl.load(states + (state * (TAPS - 1) + taps) * WIDTH + channels, is_kept, other=0)
    for row in range(first, end):
        taps = (slots + TAPS - 1 - position % TAPS) % TAPS
        latest = tl.load(x + tl.cast(row, tl.int64) * x_stride + channels, inside, other=0).to(tl.float32)
        ring = tl.where(is_slot & (taps == TAPS - 1), latest, ring)
        total = tl.sum(ring * tl.load(filters + taps * WIDTH + channels, is_slot, other=0), 0)[None, :]
        tl.store(y + tl.cast(row, tl.int64) * WIDTH + channels, total * tl.sigmoid(total), inside)
        state = _saved_to(blocks, position, tl.load(flags + row))
        if state != _NULL:
            tl.debug_barrier()  # another thread may not yet have read what this one overwrites
            tl.store(states + (state * (TAPS - 1) + taps - 1) * WIDTH + channels, ring, is_slot & (taps > 0))
        position += 1


def delta_rule(qkv: Tensor, gates: Tensor, spec: DeltaSpec, states: Tensor, batch: Batch) -> Tensor:
    y = qkv.new_empty(len(qkv), spec.num_value_heads * spec.value_size)
    _delta_rule[len(batch.block_table), spec.num_value_heads](
        qkv,
        qkv.stride(0),
        gates,
        gates.stride(0),
        spec.decay,
        spec.norm_weight,
        states,
        y,
        *_batch(batch),
        EPS=float(spec.eps),
        KEY_HEADS=spec.num_key_heads,
        HEADS=spec.num_value_heads,
        KEY_SIZE=spec.key_size,
        SIZE=spec.value_size,
        LINES=triton.next_power_of_2(spec.key_size),
        DIMS=triton.next_power_of_2(spec.value_size),
        num_warps=8,
    )
    return y


@triton.jit(do_not_specialize=_BATCH)
def _delta_rule(
    qkv: tl.tensor,
    qkv_stride: int,
    gates: tl.tensor,
    gate_stride: int,
    decay: tl.tensor,
    norm_weight: tl.tensor,
    states: tl.tensor,
    y: tl.tensor,
    first_rows: tl.tensor,
    positions: tl.tensor,
    flags: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    rows: int,
    EPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    LINES: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A program takes one value head of one sequence."""
    first, end = _run_of(first_rows, flags, rows)
    head, lines, dims = tl.program_id(1), tl.arange(0, LINES), tl.arange(0, DIMS)
    is_line, is_dim = lines < KEY_SIZE, dims < SIZE
    cells, is_cell = (head * KEY_SIZE + lines[:, None]) * SIZE + dims[None, :], is_line[:, None] & is_dim[None, :]
    blocks, position = (
        block_table + tl.program_id(0).to(tl.int64) * table_stride,
        tl.load(positions + first, first < end, 0),
    )
    state = tl.load(blocks + tl.maximum(position - 1, 0) // _BLOCK).to(tl.int64)
    memory = tl.load(states + state * (HEADS * KEY_SIZE * SIZE) + cells, is_cell & (position > 0), other=0)
    rate, bias, weight = tl.load(decay + head), tl.load(decay + HEADS + head), tl.load(norm_weight + dims, is_dim, 0)
    for row in range(first, end):
        inputs, own_gates = qkv + tl.cast(row, tl.int64) * qkv_stride, gates + tl.cast(row, tl.int64) * gate_stride
        query = _unit(inputs + head * KEY_HEADS // HEADS * KEY_SIZE + lines, is_line) * KEY_SIZE**-0.5
        key = _unit(inputs + (KEY_HEADS + head * KEY_HEADS // HEADS) * KEY_SIZE + lines, is_line)[:, None]
        value = tl.load(inputs + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + dims, is_dim, other=0).to(tl.float32)
        write = tl.sigmoid(tl.load(own_gates + HEADS * SIZE + head).to(tl.float32))
        interval = tl.load(own_gates + HEADS * SIZE + HEADS + head).to(tl.float32) + bias
        softplus = tl.where(interval < 0, 0.0, interval) + tl.log(1 + tl.exp(-tl.abs(interval)))

        memory *= tl.exp(rate * softplus)
        memory += key * ((value - tl.sum(memory * key, 0)) * write)[None, :]
        output = tl.sum(memory * query[:, None], 0)
        gate = tl.load(own_gates + head * SIZE + dims, is_dim, other=0).to(tl.float32)
        output *= tl.rsqrt(tl.sum(output * output) / SIZE + EPS) * weight * gate * tl.sigmoid(gate)
        tl.store(y + (tl.cast(row, tl.int64) * HEADS + head) * SIZE + dims, output, is_dim)
        state = _saved_to(blocks, position, tl.load(flags + row))
        if state != _NULL:
            tl.store(states + state * (HEADS * KEY_SIZE * SIZE) + cells, memory, is_cell)
        position += 1


@triton.jit
def _unit(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, other=0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + _L2_NORM_EPS)
