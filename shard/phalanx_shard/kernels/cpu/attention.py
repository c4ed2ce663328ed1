"""Paged attention, the same code for prefill and decode.

Both products run on the same tiles as the linear layers. The softmax takes whole rows of scores, and a key's lane
depends only on its position, so masked keys add exact zeros to every sum. In int8, the products take the codes, and
the scales are applied to the scores and to the probabilities.
"""

import math
from typing import NamedTuple

from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.kernels.cpu.cache import Paging, block_of, scales_of
from phalanx_shard.kernels.cpu.jit import device_function, inlined
from phalanx_shard.kernels.cpu.pairs import narrow_row, pair_up
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    Longs,
    address_of,
    exp,
    fma,
    lane_numbers,
    lane_sum,
    load,
    load_within,
    longs_of,
    round_up,
    row_max,
    splat,
    store,
    store_within,
)
from phalanx_shard.kernels.cpu.tiles import (
    INT8,
    PAIRS,
    PANEL,
    TILE_ROWS,
    element_bytes,
    multiply,
)

# How many (token, query head) pairs share one pass over a KV head.
QUERIES_PER_PASS = 3 * TILE_ROWS


class AttendArguments(NamedTuple):
    queries: Matrix
    paging: Paging
    first_query_head: Ints  # of each KV head, and then the number of query heads
    cached_heads: int  # as many as KV heads, or one for all
    tokens_per_pass: int
    scale: float
    window: int
    soft_cap: float
    alibi_slopes: Floats
    sinks: Floats
    distance_bias: Matrix
    last_seen: Ints
    # Per thread and query: [the scaled query | its output | its scores], the first two padded to whole panels.
    # Each thread's last row is for the addresses of the keys and values.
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
    cached, value_size = kv_head % args.cached_heads, paging.value_size
    count, padded, stride = (end - row) * group, round_up(size, PANEL), args.workspace.stride
    in_pairs = paging.storage == PAIRS
    queries = Matrix(
        row_of(args.workspace, thread * args.workspace_rows), stride, (size + 1) // 2 if in_pairs else size
    )
    outputs = Matrix(queries.data + padded, stride, round_up(value_size, PANEL))
    scores = Matrix(outputs.data + padded, stride, 0)
    runs = longs_of(row_of(queries, args.workspace_rows - 1))
    # The keys that some query of this pass sees, from the start of a block.
    start = _first_visible(position, args.window) // TOKENS_PER_BLOCK * TOKENS_PER_BLOCK
    stop = args.last_seen[end - 1] + 1

    for query in range(count):
        source = row_of(args.queries, row + query // group) + (first_head + query % group) * size
        for index in range(0, size, LANES):
            store(row_of(queries, query) + index, load_within(source, index, size, 0.0) * args.scale)
        if in_pairs:
            narrow_row(row_of(queries, query), size, row_of(queries, query))
    _score(paging, row, cached, start, stop, queries, count, scores, runs)
    if paging.storage == INT8:
        _scale(paging, row, cached, start, stop, scores, count, 0)
    for query in range(count):
        slope = args.alibi_slopes[first_head + query % group] if address_of(args.alibi_slopes) else 0.0
        sink = args.sinks[first_head + query % group] if address_of(args.sinks) else -math.inf
        if args.distance_bias.width:
            _add_bias(row_of(scores, query), start, stop, row + query // group, first_head + query % group, args)
        total = _exponentiate(row_of(scores, query), start, stop, row + query // group, slope, sink, args)
        row_of(queries, query)[0] = total  # the query itself is no longer needed
    if paging.storage == INT8:
        _scale(paging, row, cached, start, stop, scores, count, 1)
    _mix(paging, row, cached, start, stop, scores, count, outputs, runs)
    for query in range(count):
        target = row_of(args.y, row + query // group) + (first_head + query % group) * value_size
        for index in range(0, value_size, LANES):
            store_within(target, index, value_size, load(row_of(outputs, query) + index) / row_of(queries, query)[0])


@device_function
def _first_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@inlined
def _score(
    paging: Paging, row: int, head: int, start: int, stop: int, queries: Matrix, count: int, scores: Matrix, runs: Longs
) -> None:
    panel_bytes, panels = queries.width * PANEL * element_bytes(paging.storage), round_up(stop - start, PANEL) // PANEL
    for panel in range(panels):
        position = start + panel * PANEL
        runs[panel] = (
            address_of(block_of(paging, row, position, head)[0]) + position % TOKENS_PER_BLOCK // PANEL * panel_bytes
        )
    runs[panels] = address_of(block_of(paging, row, start, head)[1])  # the values come next
    for panel in range(panels):
        target = Matrix(scores.data + start + panel * PANEL, scores.stride, PANEL)
        multiply(queries, count, runs + panel, queries.width, paging.storage, target, 1, 0)


@device_function
def _scale(paging: Paging, row: int, head: int, start: int, stop: int, scores: Matrix, count: int, part: int) -> None:
    """Multiply by the scales of the keys (part 0) or of the values (part 1). What lies past `stop` is not used."""
    for first in range(start, stop, TOKENS_PER_BLOCK):
        scales = scales_of(paging, row, first, head)[part]
        for query in range(count):
            block = row_of(scores, query) + first
            for index in range(0, TOKENS_PER_BLOCK, LANES):
                store(block + index, load(block + index) * load(scales + index))


@device_function
def _add_bias(scores: Floats, start: int, stop: int, row: int, head: int, args: AttendArguments) -> None:
    table, width = row_of(args.distance_bias, head), args.distance_bias.width
    for index in range(start, stop, LANES):
        place = min(max(width // 2 + index - args.paging.positions[row], 0), width - LANES)
        store(scores + index, load(scores + index) + load(table + place))


@device_function
def _exponentiate(
    scores: Floats, start: int, stop: int, row: int, slope: float, sink: float, args: AttendArguments
) -> float:
    """Turn one query's scores into unnormalised probabilities, and return their sum with its sink's."""
    stop, position = round_up(stop, PANEL), args.paging.positions[row]
    if args.soft_cap or slope:
        for index in range(start, stop, LANES):
            values = load(scores + index)
            if args.soft_cap:  # cap * tanh(values / cap)
                values = args.soft_cap - 2 * args.soft_cap / (exp(values * (2 / args.soft_cap)) + 1.0)
            store(scores + index, fma(lane_numbers() + (index - position), slope, values))
    for index in range(start, _first_visible(position, args.window)):
        scores[index] = -math.inf
    for index in range(args.last_seen[row] + 1, stop):
        scores[index] = -math.inf
    peak, sums = row_max(scores + start, stop - start), splat(0.0)
    for index in range(start, stop, PANEL):
        low, high = exp(load(scores + index) - peak), exp(load(scores + index + LANES) - peak)
        sums += low + high
        if args.paging.storage == PAIRS:
            store(scores + index // 2, pair_up(low, high))
        else:
            store(scores + index, low)
            store(scores + index + LANES, high)
    total: float = lane_sum(sums) + (math.exp(sink - peak) if address_of(args.sinks) else 0.0)
    return total


@inlined
def _mix(
    paging: Paging, row: int, head: int, start: int, stop: int, scores: Matrix, count: int, outputs: Matrix, runs: Longs
) -> None:
    pair = 2 if paging.storage == PAIRS else 1
    # No further than `stop`: the slots after it hold another sequence's leftovers.
    weights = Matrix(scores.data + start // pair, scores.stride, (stop - start + pair - 1) // pair)
    blocks, run_depth = round_up(stop - start, TOKENS_PER_BLOCK) // TOKENS_PER_BLOCK, TOKENS_PER_BLOCK // pair
    panel_bytes = run_depth * PANEL * element_bytes(paging.storage)
    for panel in range(outputs.width // PANEL):
        for block in range(blocks):
            runs[block] = (
                address_of(block_of(paging, row, start + block * TOKENS_PER_BLOCK, head)[1]) + panel * panel_bytes
            )
        runs[blocks] = runs[0] + panel_bytes
        target = Matrix(outputs.data + panel * PANEL, outputs.stride, PANEL)
        multiply(weights, count, runs, run_depth, paging.storage, target, 1, 0)
