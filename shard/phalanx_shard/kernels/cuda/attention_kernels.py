"""The kernels of paged attention: an online softmax as in FlashAttention, with split-KV as in Flash-Decoding.

A row's result is the same to the bit in any tile and any batch, because its arithmetic follows from its position:

- Turns and segments start at multiples of their sizes. Each segment starts from the empty state, and the segments'
  states are folded from first to last by `_fold`, whichever kernel does it.
- A turn or a segment of which the row sees nothing leaves its state exactly as it was, so it does not matter how far
  the tile's other rows reach. Nor does folding a state into the empty one change it.
- No order of sums is left to the compiler, but for that inside `tl.dot`. Nor is the choice of which products to fuse
  with a sum: these kernels must be launched with `enable_fp_fusion=False`.

A *state* is a peak score, a mass and a weighted sum of values. Scores are in powers of two, and weights are relative
to the peak.
"""

import math

import triton
import triton.language as tl

from phalanx_shard.kernels.cuda.attention_work import read_item, read_split_row
from phalanx_shard.kernels.cuda.cache import read_heads, slot_offsets

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["last_seen", "block_table", "table_stride"])
def attend_items(
    queries: tl.tensor,
    query_stride: int,
    block_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    first_query_head: tl.tensor,
    alibi_slopes: tl.tensor,
    last_seen: tl.tensor,
    sinks: tl.tensor,
    distance_bias: tl.tensor,
    block_table: tl.tensor,
    table_stride: int,
    counts: tl.tensor,
    items: tl.tensor,
    part_weights: tl.tensor,
    part_sums: tl.tensor,
    y: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROTATED: tl.constexpr,
    ROTATED_DIMS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT_KEYS: tl.constexpr,
) -> None:
    """A program takes one KV head of every nth item. Its lanes are the tile's tokens times that head's query heads.

    Without `values`, all read one cached head, which is ROTATED numbers and then the latent that is also its value.
    """
    VALUE_SIZE: tl.constexpr = HEAD_SIZE - ROTATED
    kv_head = tl.program_id(0) % KV_HEADS
    cached_head = 0 if values is None else kv_head
    first_head, end_head = tl.load(first_query_head + kv_head), tl.load(first_query_head + kv_head + 1)
    for index in tl.range(
        tl.program_id(0) // KV_HEADS, tl.load(counts), tl.num_programs(0) // KV_HEADS, disable_licm=True
    ):  # most programs have one item, so hoisting would only take registers from the loop within
        tile, key_range, destination = read_item(items, index)
        sequence, first_row, tokens, first_position = tile
        start, end = key_range
        lanes, dims = tl.arange(0, LANES), tl.arange(0, DIMS)[None, :]
        token, heads = lanes // GROUP, first_head + lanes % GROUP
        is_lane = (token < tokens) & (heads < end_head)
        is_element = is_lane[:, None] & (dims < VALUE_SIZE)
        rows = (first_row + token).to(tl.int64)
        own_queries = queries + (rows * query_stride + heads * HEAD_SIZE)[:, None]
        q = tl.load(own_queries + ROTATED + dims, is_element, other=0)
        if values is None:
            rotated_dims = tl.arange(0, ROTATED_DIMS)[None, :]
            rotated_q = tl.load(own_queries + rotated_dims, is_lane[:, None] & (rotated_dims < ROTATED), other=0)
        if alibi_slopes is not None:
            slopes = tl.load(alibi_slopes + heads, is_lane, other=0)[:, None] * _LOG2_E
        blocks = block_table + sequence.to(tl.int64) * table_stride

        # One loop for all segments, masked or not: each further loop would drain and refill the pipeline of loads.
        folded_peak, folded_mass, folded_sums = _empty_state(LANES, DIMS)
        peak, mass, sums = _empty_state(LANES, DIMS)
        for first_key in range(start // KEYS * KEYS, end, KEYS):
            if (first_key % SEGMENT_KEYS == 0) & (first_key > start):
                folded_peak, folded_mass, folded_sums = _fold(folded_peak, folded_mass, folded_sums, peak, mass, sums)
                peak, mass, sums = _empty_state(LANES, DIMS)

            key_positions = tl.multiple_of(first_key, KEYS) + tl.arange(0, KEYS)
            # Slots past the end or before the window may hold NaN, which a weight of 0 would not cancel.
            written = key_positions < end
            if WINDOW > 0:
                written &= key_positions >= start
            starts, scale_slots = slot_offsets(
                keys, blocks, key_positions, written, cached_head, block_stride, HEAD_SIZE
            )
            slots, readable = starts[:, None] + ROTATED + dims, written[:, None] & (dims < VALUE_SIZE)
            k = read_heads(keys, slots, readable, scale_slots, written).to(q.dtype)
            v = k if values is None else read_heads(values, slots, readable, scale_slots, written).to(q.dtype)

            # The true scores are these times `factor`, which costs nothing if it waits for the peak's subtraction.
            scores, factor = tl.dot(q, tl.trans(k), input_precision="ieee"), SCALE * _LOG2_E
            if values is None:
                is_rotated = written[:, None] & (rotated_dims < ROTATED)
                rotated_k = read_heads(keys, starts[:, None] + rotated_dims, is_rotated, scale_slots, written).to(
                    q.dtype
                )
                scores = tl.dot(rotated_q, tl.trans(rotated_k), scores, input_precision="ieee")
            if SOFT_CAP > 0:  # tanh(u) is 2 sigmoid(2u) - 1
                scores, factor = 2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1, SOFT_CAP * _LOG2_E
            if alibi_slopes is not None:
                distances = (first_position - first_key + token)[:, None] - tl.arange(0, KEYS)[None, :]
                scores, factor = scores * factor - slopes * distances, 1.0
            if distance_bias is not None:
                ahead = tl.arange(0, KEYS)[None, :] - (first_position - first_key + token)[:, None]
                places = tl.minimum(tl.maximum(ahead, -BIAS_REACH), BIAS_REACH) + BIAS_REACH
                biases = tl.load(distance_bias + heads[:, None] * (2 * BIAS_REACH + 1) + places, is_lane[:, None], 0)
                scores, factor = scores * factor + biases * _LOG2_E, 1.0

            # Only the turns on the diagonal and at the window's edge pay for a mask.
            is_edge = first_key + KEYS - 1 > first_position
            if last_seen is not None:  # an encoder's keys may end before the query's own position
                is_edge |= first_key + KEYS > end
            if WINDOW > 0:
                is_edge |= first_key < first_position + tokens - WINDOW
            masked = scores
            if is_edge:
                own_key, turn_keys = (first_position - first_key + token)[:, None], tl.arange(0, KEYS)[None, :]
                if last_seen is None:
                    visible = turn_keys <= own_key
                else:
                    visible = turn_keys <= tl.load(last_seen + rows, is_lane, other=0)[:, None] - first_key
                if WINDOW > 0:
                    visible &= turn_keys > own_key - WINDOW
                masked = tl.where(visible, scores, -float("inf"))
            # The same as `masked`. But Triton keeps the weights in registers only if it sees one product feed the
            # next, and it does not look through a branch.
            scores = tl.where(is_edge, masked, scores)

            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights, decay = tl.exp2(tl.fma(scores, factor, -new_peak[:, None])), tl.exp2(peak - new_peak)
            mass = tl.fma(mass, decay, _sum_in_pairs(weights))
            sums = tl.dot(weights.to(q.dtype), v, sums * decay[:, None], input_precision="ieee")
            peak = new_peak
        peak, mass, sums = _fold(folded_peak, folded_mass, folded_sums, peak, mass, sums)

        first_part, parts = destination
        if parts == 0:
            results = _result(peak, mass, sums, sinks, heads, is_lane)
            tl.store(y + (rows * QUERY_HEADS + heads)[:, None] * VALUE_SIZE + dims, results, is_element)
        else:
            entries = (first_part + token * parts) * QUERY_HEADS + heads
            tl.store(part_weights + 2 * entries, peak, is_lane)
            tl.store(part_weights + 2 * entries + 1, mass, is_lane)
            tl.store(part_sums + entries[:, None] * VALUE_SIZE + dims, sums, is_element)


@triton.jit
def fold_parts(
    counts: tl.tensor,
    split_rows: tl.tensor,
    sinks: tl.tensor,
    part_weights: tl.tensor,
    part_sums: tl.tensor,
    y: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A program takes HEADS heads of every nth split row."""
    heads, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIMS)[None, :]
    is_head = heads < QUERY_HEADS
    is_element = is_head[:, None] & (dims < HEAD_SIZE)
    for index in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        row, first_part, parts = read_split_row(split_rows, index)
        peak, mass, sums = _empty_state(HEADS, DIMS)
        # The folds must wait for each other, but their loads need not.
        for part in tl.range(first_part, first_part + parts, num_stages=8):
            entries = part * QUERY_HEADS + heads
            next_peak = tl.load(part_weights + 2 * entries, is_head, other=0)
            next_mass = tl.load(part_weights + 2 * entries + 1, is_head, other=1)
            next_sums = tl.load(part_sums + entries[:, None] * HEAD_SIZE + dims, is_element, other=0)
            peak, mass, sums = _fold(peak, mass, sums, next_peak, next_mass, next_sums)
        places = row.to(tl.int64) * QUERY_HEADS + heads
        tl.store(y + places[:, None] * HEAD_SIZE + dims, _result(peak, mass, sums, sinks, heads, is_head), is_element)


@triton.jit
def _result(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, sinks: tl.tensor, heads: tl.tensor, is_head: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        mass += tl.exp2(tl.fma(tl.load(sinks + heads, is_head, other=0), _LOG2_E, -peak))
    return sums / mass[:, None]


@triton.jit
def _empty_state(LANES: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    """The peak is finite, so that the difference of two is never NaN."""
    return tl.full((LANES,), -1e30, tl.float32), tl.zeros((LANES,), tl.float32), tl.zeros((LANES, DIMS), tl.float32)


@triton.jit
def _fold(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, next_peak: tl.tensor, next_mass: tl.tensor, next_sums: tl.tensor
) -> tl.tuple:
    new_peak = tl.maximum(peak, next_peak)
    decay, next_decay = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    new_sums = tl.fma(sums, decay[:, None], next_sums * next_decay[:, None])
    return new_peak, tl.fma(mass, decay, next_mass * next_decay), new_sums


@triton.jit
def _sum_in_pairs(x: tl.tensor) -> tl.tensor:
    """Each row's sum, by a fixed tree. `tl.sum` adds in an order that follows the tile's layout in threads and warps.

    Neighbours go first and then halves, so that what a thread holds of a product is added before any exchange.
    """
    x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    for _ in tl.static_range(8):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.sum(x, 1)
