"""Recurrent layers: a causal convolution and the gated delta rule.

Both go token by token, in prefill as in decode, so a state's bits do not depend on where a chunk ends. There is an item
for every row, but a sequence's first row does the work for the others.
"""

import math
from typing import NamedTuple

from torch import Tensor

from phalanx.internal.protocol import NULL_BLOCK, TOKENS_PER_BLOCK
from phalanx_shard.execution.batch import CONTINUES, SAVES, Batch
from phalanx_shard.kernels.cpu.jit import device_function
from phalanx_shard.kernels.cpu.memory import Scratch
from phalanx_shard.kernels.cpu.program import Matrix, ThreadPool, arguments, matrix, pointer, row_of
from phalanx_shard.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Vector,
    copy_row,
    exp,
    fma,
    lane_sum,
    load,
    load_within,
    splat,
    store,
    store_within,
)
from phalanx_shard.kernels.interface import L2_NORM_EPS, DeltaSpec

_LINEAR_SOFTPLUS = 20.0  # above this, softplus(x) is x in float32


class StateTable(NamedTuple):
    """One layer's states, and which of them the batch's rows read and write."""

    states: Matrix  # a row for each
    positions: Ints
    sequence_of_row: Ints
    flags: Ints
    table: Ints
    table_width: int


def _state_table(states: Tensor, batch: Batch) -> StateTable:
    by_row = map(pointer, (batch.positions, batch.sequence_of_row, batch.state_flags))
    positions, sequences, flags = by_row
    table = batch.block_table
    return StateTable(matrix(states.flatten(1)), positions, sequences, flags, pointer(table), table.stride(0))


@device_function
def _state_at(table: StateTable, row: int, position: int) -> int:
    state: int = table.table[table.sequence_of_row[row] * table.table_width + position // TOKENS_PER_BLOCK]
    return state


@device_function
def _saved_to(table: StateTable, row: int) -> int:
    return _state_at(table, row, table.positions[row]) if table.flags[row] & SAVES else NULL_BLOCK


@device_function
def _end_of_run(table: StateTable, row: int, rows: int) -> int:
    row += 1
    while row < rows and table.flags[row] & CONTINUES:
        row += 1
    return row


@device_function
def _clear(row: Floats, width: int) -> None:
    for index in range(0, width, LANES):
        store_within(row, index, width, splat(0.0))


@device_function
def _silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


class ConvolveArguments(NamedTuple):
    x: Matrix
    filters: Matrix
    taps: int
    table: StateTable
    columns: int  # which share out the channels
    earlier: Matrix  # taps - 1 rows for each thread: the inputs before the run, which a save may overwrite in the state
    y: Matrix


def convolve(pool: ThreadPool, scratch: Scratch, x: Tensor, filters: Tensor, states: Tensor, batch: Batch) -> Tensor:
    taps, y = len(filters), scratch.rows(*x.shape)
    earlier = scratch.rows(pool.count * (taps - 1), x.shape[1])
    table = _state_table(states, batch)
    values = ConvolveArguments(matrix(x), matrix(filters), taps, table, pool.count, matrix(earlier), matrix(y))
    pool.launch(_convolve, values, len(x), columns=pool.count)
    return y


def _convolve(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, filters, taps, table, columns, earlier, y = arguments(ConvolveArguments, address)
    if table.flags[first] & CONTINUES:
        return
    low = column * x.width // columns
    width, kept, position = (column + 1) * x.width // columns - low, taps - 1, table.positions[first]
    for back in range(kept):
        target = row_of(earlier, thread * kept + back) + low
        if position:
            copy_row(row_of(table.states, _state_at(table, first, position - 1)) + back * x.width + low, target, width)
        else:
            _clear(target, width)
    for row in range(first, _end_of_run(table, first, rows)):
        sums, state = row_of(y, row) + low, _saved_to(table, row)
        _clear(sums, width)
        for tap in range(taps):
            at, weights = row - kept + tap, row_of(filters, tap) + low
            source = (row_of(x, at) if at >= first else row_of(earlier, thread * kept + kept + at - first)) + low
            for index in range(0, width, LANES):
                inputs, so_far = load_within(source, index, width, 0.0), load_within(sums, index, width, 0.0)
                total = fma(inputs, load_within(weights, index, width, 0.0), so_far)
                store_within(sums, index, width, _silu(total) if tap == kept else total)
            if tap and state != NULL_BLOCK:
                copy_row(source, row_of(table.states, state) + (tap - 1) * x.width + low, width)


class DeltaArguments(NamedTuple):
    qkv: Matrix
    gates: Matrix
    key_heads: int
    key_size: int
    decay: Matrix
    norm_weight: Matrix
    eps: float
    table: StateTable
    memories: Matrix  # one for each thread, between saves
    corrections: Matrix  # these two have a row of a value's size for each thread
    outputs: Matrix
    y: Matrix


def delta_rule(
    pool: ThreadPool, scratch: Scratch, qkv: Tensor, gates: Tensor, spec: DeltaSpec, states: Tensor, batch: Batch
) -> Tensor:
    y = scratch.rows(len(qkv), spec.num_value_heads * spec.value_size)
    memories = scratch.rows(pool.count, spec.key_size * spec.value_size)
    corrections, outputs = scratch.rows(pool.count, spec.value_size), scratch.rows(pool.count, spec.value_size)
    values = DeltaArguments(
        matrix(qkv),
        matrix(gates),
        spec.num_key_heads,
        spec.key_size,
        matrix(spec.decay),
        matrix(spec.norm_weight[None]),
        float(spec.eps),
        _state_table(states, batch),
        matrix(memories),
        matrix(corrections),
        matrix(outputs),
        matrix(y),
    )
    pool.launch(_delta_rule, values, len(qkv), columns=spec.num_value_heads)
    return y


def _delta_rule(address: int, head: int, first: int, end: int, rows: int, thread: int) -> None:
    args = arguments(DeltaArguments, address)
    table, key_size, size, heads = args.table, args.key_size, args.norm_weight.width, args.decay.width
    if table.flags[first] & CONTINUES:
        return
    own, correction, output = (
        row_of(args.memories, thread),
        row_of(args.corrections, thread),
        row_of(args.outputs, thread),
    )
    memory, key_width, position = own, args.key_heads * key_size, table.positions[first]
    if position:
        memory = row_of(table.states, _state_at(table, first, position - 1)) + head * key_size * size
    else:
        _clear(own, key_size * size)
    for row in range(first, _end_of_run(table, first, rows)):
        query = row_of(args.qkv, row) + head * args.key_heads // heads * key_size
        key, value = query + key_width, row_of(args.qkv, row) + 2 * key_width + head * size
        query_scale = 1 / math.sqrt((_sum_of_squares(query, key_size) + L2_NORM_EPS) * key_size)
        key_scale = 1 / math.sqrt(_sum_of_squares(key, key_size) + L2_NORM_EPS)
        gates = row_of(args.gates, row)
        write = 1 / (1 + math.exp(-gates[heads * size + head]))
        interval = gates[heads * size + heads + head] + row_of(args.decay, 1)[head]
        interval = interval if interval > _LINEAR_SOFTPLUS else math.log1p(math.exp(interval))
        decay = math.exp(args.decay.data[head] * interval)

        _recall(memory, key, key_size, size, correction)
        for index in range(0, size, LANES):
            error = load_within(value, index, size, 0.0) - load(correction + index) * (decay * key_scale)
            store(correction + index, error * (write * key_scale))
        state = _saved_to(table, row)
        updated = own if state == NULL_BLOCK else row_of(table.states, state) + head * key_size * size
        for line in range(key_size):
            source, target, factor = memory + line * size, updated + line * size, splat(key[line])
            for index in range(0, size, LANES):
                faded = load_within(source, index, size, 0.0) * decay
                store_within(target, index, size, fma(factor, load(correction + index), faded))
        memory = updated

        _recall(memory, query, key_size, size, output)
        scale = query_scale / math.sqrt(_sum_of_squares(output, size) * query_scale**2 / size + args.eps)
        for index in range(0, size, LANES):
            normed = load(output + index) * scale * load_within(args.norm_weight.data, index, size, 0.0)
            gate = _silu(load_within(gates + head * size, index, size, 0.0))
            store_within(row_of(args.y, row) + head * size, index, size, normed * gate)


@device_function
def _recall(memory: Floats, key: Floats, key_size: int, size: int, result: Floats) -> None:
    """The key times the [key_size, size] memory. The result is padded to whole vectors."""
    for index in range(0, size, LANES):
        store(result + index, splat(0.0))
    for line in range(key_size):
        source, factor = memory + line * size, splat(key[line])
        for index in range(0, size, LANES):
            store(result + index, fma(load_within(source, index, size, 0.0), factor, load(result + index)))


@device_function
def _sum_of_squares(row: Floats, width: int) -> float:
    squares = splat(0.0)
    for index in range(0, width, LANES):
        values = load_within(row, index, width, 0.0)
        squares = fma(values, values, squares)
    total: float = lane_sum(squares)
    return total
