"""Logprobs and the top n tokens, in two launches: one over each part of each row, and one that merges a row's parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.cuda.vocabulary import (
    PARTS,
    REMOVED,
    TURN,
    lane_peaks,
    of_parts,
    own_part,
    part_mass,
    read,
    row_mass,
    split,
)
from phalanx_shard.kernels.interface import Logprobs

_LAST_ID = tl.constexpr(2**31 - 1)
# No logit has either key. The lower one stands for id 0, so it is safe to look up.
_ABOVE_ALL, _BELOW_ALL = tl.constexpr(2**63 - 1), tl.constexpr(-(2**63) + 2**31 - 1)


def logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> Logprobs:
    rows, vocab = logits.shape
    parts, span = split(vocab)
    sums = logits.new_empty(rows, 2, PARTS.value)  # each part's peak, and its mass
    keys = logits.new_empty(rows, top_n, PARTS.value, dtype=torch.int64)  # each part's own top n
    result = Logprobs(
        logits.new_empty(rows), logits.new_empty(rows, top_n, dtype=torch.int32), logits.new_empty(rows, top_n)
    )
    common = (logits, logits.stride(0), sums, keys, top_n, vocab, span)
    _rank_parts[rows, parts](*common)
    _merge_logprobs[(rows,)](*common, token_ids, token_ids.stride(0), *result, num_warps=1)
    return result


@triton.jit(do_not_specialize=["logits", "logits_stride", "top_n", "vocab", "span"])
def _rank_parts(
    logits: tl.tensor, logits_stride: int, sums: tl.tensor, keys: tl.tensor, top_n: int, vocab: int, span: int
) -> None:
    row, part, start, end = own_part(vocab, span)
    logits += row * logits_stride
    peaks, _ = lane_peaks(logits, start, end)
    peak = tl.max(peaks)
    tl.store(sums + row * 2 * PARTS + part, peak)
    tl.store(sums + (row * 2 + 1) * PARTS + part, part_mass(logits, peak, 1.0, start, end))
    previous = tl.full((), _ABOVE_ALL, tl.int64)
    for place in range(top_n):
        largest = tl.full((TURN,), _BELOW_ALL, tl.int64)
        for first in range(start, end, TURN):
            ids, values = read(logits, first, end)
            own = _keys(ids, values)
            largest = tl.where((ids < end) & (own < previous), tl.maximum(largest, own), largest)
        previous = tl.max(largest)
        tl.store(keys + (row * top_n + place) * PARTS + part, previous)


@triton.jit
def _keys(ids: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Integers in the order of the logits, among which a tie goes to the lower id. No two are equal."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # which also makes the two zeros one
    return (ordered.to(tl.int64) << 32) + (ids ^ _LAST_ID).to(tl.int64)


@triton.jit(do_not_specialize=["logits", "logits_stride", "top_n", "vocab", "span", "token_ids", "ids_stride"])
def _merge_logprobs(
    logits: tl.tensor,
    logits_stride: int,
    sums: tl.tensor,
    keys: tl.tensor,
    top_n: int,
    vocab: int,
    span: int,
    token_ids: tl.tensor,
    ids_stride: int,
    chosen: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
) -> None:
    row, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    logits += row * logits_stride
    peaks = of_parts(sums + row * 2 * PARTS, REMOVED, vocab, span)
    peak = tl.max(peaks)
    log_mass = tl.log(row_mass(peaks, of_parts(sums + (row * 2 + 1) * PARTS, 0.0, vocab, span), 1.0))
    token = tl.load(token_ids + row * ids_stride)
    logit = tl.load(logits + token, (token >= 0) & (token < vocab), other=REMOVED)
    tl.store(chosen + row, logit - peak - log_mass)

    taken = tl.zeros((PARTS,), tl.int32)
    for place in range(top_n):
        heads = tl.load(keys + (row * top_n + taken) * PARTS + parts, parts * span < vocab, other=_BELOW_ALL)
        best = tl.max(heads)
        taken += (heads == best).to(tl.int32)
        best_id = (best & _LAST_ID).to(tl.int32) ^ _LAST_ID
        tl.store(top_ids + row * top_n + place, best_id)
        tl.store(top + row * top_n + place, tl.load(logits + best_id) - peak - log_mass)
