"""Paged attention, the same code for prefill and decode.

Keys are cached as [block, head, head_size, token] and values as [block, head, token, padded head_size]. Each is
then a set of panels, and both products run on the same tiles as the linear layers. The softmax takes whole rows
of scores, and a key's lane depends only on its position, so masked keys add exact zeros to every sum.
"""

import math
from typing import NamedTuple

from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.kernels.cpu.jit import device_function
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import (
    LANES,
    Bytes,
    Floats,
    Ints,
    address_of,
    exp,
    fma,
    lane_numbers,
    lane_sum,
    load,
    load_within,
    round_up,
    row_max,
    splat,
    store,
    store_within,
)
from phalanx_shard.kernels.cpu.tiles import PANEL, TILE_ROWS, element_bytes, multiply, write_element

# How many (token, query head) pairs share one pass over a KV head.
QUERIES_PER_PASS = 2 * TILE_ROWS


class Paging(NamedTuple):
    """One layer's cache, and where the batch's rows lie in it."""

    keys: Bytes
    values: Bytes
    storage: int
    num_kv_heads: int
    head_size: int
    positions: Ints
    sequence_of_row: Ints
    block_table: Ints
    table_width: int


@device_function
def _block(paging: Paging, row: int, position: int, head: int) -> tuple[Bytes, Bytes]:
    """One head's keys and values in the block that holds this position of the row's sequence."""
    block = paging.block_table[paging.sequence_of_row[row] * paging.table_width + position // TOKENS_PER_BLOCK]
    offset = (block * paging.num_kv_heads + head) * TOKENS_PER_BLOCK * element_bytes(paging.storage)
    return paging.keys + offset * paging.head_size, paging.values + offset * round_up(paging.head_size, PANEL)


class RotateArguments(NamedTuple):
    qkv: Matrix
    rotary: Matrix
    paging: Paging


def rotate_and_cache(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    qkv, rotary, paging = arguments(RotateArguments, address)
    size, half = paging.head_size, rotary.width // 2
    values_start = qkv.width - paging.num_kv_heads * size
    keys_start = values_start - paging.num_kv_heads * size
    for row in range(first, end):
        source, position = row_of(qkv, row), paging.positions[row]
        angles = row_of(rotary, position)
        for index in range(0, half, LANES):
            cos, sin = load_within(angles, index, half, 0.0), load_within(angles + half, index, half, 0.0)
            for start in range(0, values_start, size):
                low = load_within(source + start, index, half, 0.0)
                high = load_within(source + start + half, index, half, 0.0)
                store_within(source + start, index, half, low * cos - high * sin)
                store_within(source + start + half, index, half, high * cos + low * sin)
        slot = position % TOKENS_PER_BLOCK
        for head in range(paging.num_kv_heads):
            keys, values = _block(paging, row, position, head)
            key, value = source + keys_start + head * size, source + values_start + head * size
            for index in range(size):
                write_element(keys, index * TOKENS_PER_BLOCK + slot, paging.storage, key[index])
            for index in range(size):
                write_element(values, slot * round_up(size, PANEL) + index, paging.storage, value[index])


class AttendArguments(NamedTuple):
    queries: Matrix
    paging: Paging
    first_query_head: Ints  # of each KV head, and then the number of query heads
    tokens_per_pass: int
    scale: float
    window: int
    soft_cap: float
    alibi_slopes: Floats
    # Per thread and query: [the scaled query | its output | its scores], the first two padded to whole panels.
    workspace: Matrix
    workspace_rows: int
    y: Matrix


def attend(address: int, kv_head: int, row: int, end: int, rows: int, thread: int) -> None:
    """There is an item for every row, but the first row of each pass does the work for the others."""
    args = arguments(AttendArguments, address)
    paging, size = args.paging, args.paging.head_size
    sequence, position = paging.sequence_of_row[row], paging.positions[row]
    if row > 0 and paging.sequence_of_row[row - 1] == sequence and position % args.tokens_per_pass:
        return
    while end < rows and paging.sequence_of_row[end] == sequence and paging.positions[end] % args.tokens_per_pass:
        end += 1
    first_head = args.first_query_head[kv_head]
    group = args.first_query_head[kv_head + 1] - first_head
    count, padded, stride = (end - row) * group, round_up(size, PANEL), args.workspace.stride
    queries = Matrix(row_of(args.workspace, thread * args.workspace_rows), stride, size)
    outputs = Matrix(queries.data + padded, stride, padded)
    scores = Matrix(outputs.data + padded, stride, 0)
    # The keys that some query of this pass sees, from the start of a block.
    start = _first_visible(position, args.window) // TOKENS_PER_BLOCK * TOKENS_PER_BLOCK
    stop = position + end - row

    for query in range(count):
        source = row_of(args.queries, row + query // group) + (first_head + query % group) * size
        for index in range(0, size, LANES):
            store(row_of(queries, query) + index, load_within(source, index, size, 0.0) * args.scale)
    _score(paging, row, kv_head, start, stop, queries, count, scores)
    for query in range(count):
        slope = args.alibi_slopes[first_head + query % group] if address_of(args.alibi_slopes) else 0.0
        total = _exponentiate(row_of(scores, query), start, stop, position + query // group, slope, args)
        row_of(queries, query)[0] = total  # the query itself is no longer needed
    _mix(paging, row, kv_head, start, stop, scores, count, outputs)
    for query in range(count):
        target = row_of(args.y, row + query // group) + (first_head + query % group) * size
        for index in range(0, size, LANES):
            store_within(target, index, size, load(row_of(outputs, query) + index) / row_of(queries, query)[0])


@device_function
def _first_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@device_function
def _score(
    paging: Paging, row: int, head: int, start: int, stop: int, queries: Matrix, count: int, scores: Matrix
) -> None:
    element = element_bytes(paging.storage)
    for position in range(start, stop, TOKENS_PER_BLOCK):
        keys, values = _block(paging, row, position, head)
        following = position + TOKENS_PER_BLOCK
        ahead = _block(paging, row, following, head)[0] if following < stop else values
        for slot in range(0, min(TOKENS_PER_BLOCK, stop - position), PANEL):
            target = Matrix(scores.data + position + slot, scores.stride, PANEL)
            panel, wanted = keys + slot * element, ahead + slot * element * paging.head_size
            multiply(queries, count, panel, TOKENS_PER_BLOCK * element, paging.storage, target, False, wanted)


@device_function
def _exponentiate(scores: Floats, start: int, stop: int, position: int, slope: float, args: AttendArguments) -> float:
    """Turn one query's scores into unnormalised probabilities, and return their sum."""
    stop = round_up(stop, LANES)
    if args.soft_cap or slope:
        for index in range(start, stop, LANES):
            values = load(scores + index)
            if args.soft_cap:  # cap * tanh(values / cap)
                values = args.soft_cap - 2 * args.soft_cap / (exp(values * (2 / args.soft_cap)) + 1.0)
            store(scores + index, fma(lane_numbers() + (index - position), slope, values))
    for index in range(start, _first_visible(position, args.window)):
        scores[index] = -math.inf
    for index in range(position + 1, stop):
        scores[index] = -math.inf
    peak, sums = row_max(scores + start, stop - start), splat(0.0)
    for index in range(start, stop, LANES):
        weights = exp(load(scores + index) - peak)
        store(scores + index, weights)
        sums += weights
    total: float = lane_sum(sums)
    return total


@device_function
def _mix(
    paging: Paging, row: int, head: int, start: int, stop: int, scores: Matrix, count: int, outputs: Matrix
) -> None:
    element = element_bytes(paging.storage)
    for position in range(start, stop, TOKENS_PER_BLOCK):
        values = _block(paging, row, position, head)[1]
        ahead = _block(paging, row, min(position + TOKENS_PER_BLOCK, stop - 1), head)[1]
        # Slots past `stop` hold another sequence's leftovers, and even 0 * NaN would spoil the sum.
        weights = Matrix(scores.data + position, scores.stride, min(TOKENS_PER_BLOCK, stop - position))
        for index in range(0, outputs.width, PANEL):
            target = Matrix(outputs.data + index, outputs.stride, PANEL)
            panel, wanted = values + index * element, ahead + index * element * TOKENS_PER_BLOCK
            multiply(weights, count, panel, outputs.width * element, paging.storage, target, position > start, wanted)
