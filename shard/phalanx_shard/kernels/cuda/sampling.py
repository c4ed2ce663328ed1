"""Sampling kernels (top-k, top-p, min-p, typical) and logprobs, a program per row, without sorting the vocabulary.

Each filter keeps the tokens whose score is within some distance of a centre: 0, which is the best score, or for
typical sampling the expected score. That distance is found by a search, in a few passes over the row. A row pays
only for the filters that it has, and a greedy row takes one pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.interface import Logprobs

_REMOVED = tl.constexpr(-float("inf"))
_LARGEST_FINITE_BITS = tl.constexpr(0x7F7FFFFF)


def _launch_options(vocab: int) -> dict[str, int]:
    span = min(max(triton.next_power_of_2(vocab), 512), 8192)  # tokens per turn of a pass
    return {"SPAN": span, "num_warps": span // 512}


def sample(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    token_ids, scores = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows, vocab)
    _sample[(rows,)](
        logits, logits.stride(0), settings, *settings.stride(), token_ids, scores, vocab, **_launch_options(vocab)
    )
    return token_ids, scores


@triton.jit(do_not_specialize=["logits", "logits_stride", "settings", "settings_stride", "field_stride"])
def _sample(
    logits: tl.tensor,
    logits_stride: int,
    settings: tl.tensor,
    settings_stride: int,
    field_stride: int,
    token_ids: tl.tensor,
    scores: tl.tensor,
    vocab: int,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    scores += row * vocab
    settings += row * settings_stride  # the fields of Draw
    temperature = tl.load(settings)
    top_k = tl.load(settings + field_stride)
    top_p = tl.load(settings + 2 * field_stride)
    min_p = tl.load(settings + 3 * field_stride)
    typical_p = tl.load(settings + 4 * field_stride)
    uniform = tl.load(settings + 5 * field_stride)

    peak, token = _first_maximum(logits, scores, temperature == 0, vocab, SPAN)
    if temperature != 0:
        mass = _write_scores(logits, peak, temperature, scores, vocab, SPAN)
        if top_k > 0:
            mass = _remove_beyond(scores, 0.0, _reach(scores, 0.0, top_k, True, vocab, SPAN), vocab, SPAN)
        if top_p < 1:
            mass = _remove_beyond(scores, 0.0, _reach(scores, 0.0, top_p * mass, False, vocab, SPAN), vocab, SPAN)
        if min_p > 0:
            mass = _remove_beyond(scores, 0.0, -tl.log(min_p), vocab, SPAN)
        if typical_p < 1:
            centre = _weighted_sum(scores, vocab, SPAN) / mass
            reach = _reach(scores, centre, typical_p * mass, False, vocab, SPAN)
            mass = _remove_beyond(scores, centre, reach, vocab, SPAN)
        drawn = _draw(scores, uniform * mass, vocab, SPAN)
        token = tl.where(drawn >= 0, drawn, token)
    tl.store(token_ids + row, token)


@triton.jit
def _read(row: tl.tensor, first: int, vocab: int, SPAN: tl.constexpr) -> tl.tuple:
    ids = first + tl.arange(0, SPAN)
    return ids, tl.load(row + ids, ids < vocab, other=_REMOVED)


@triton.jit
def _first_maximum(logits: tl.tensor, copy: tl.tensor, copies: tl.tensor, vocab: int, SPAN: tl.constexpr) -> tl.tuple:
    """The largest logit and its id. NaN never wins, and the id is 0 if nothing does."""
    peaks, best = tl.full((SPAN,), _REMOVED, tl.float32), tl.zeros((SPAN,), tl.int32)
    for first in range(0, vocab, SPAN):
        ids, values = _read(logits, first, vocab, SPAN)
        tl.store(copy + ids, values, ids < tl.where(copies, vocab, 0))
        best = tl.where(values > peaks, ids, best)
        peaks = tl.where(values > peaks, values, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, best, vocab))


@triton.jit
def _write_scores(
    logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor, scores: tl.tensor, vocab: int, SPAN: tl.constexpr
) -> tl.tensor:
    """Returns their mass: the sum of their exponentials."""
    masses = tl.zeros((SPAN,), tl.float32)
    for first in range(0, vocab, SPAN):
        ids, values = _read(logits, first, vocab, SPAN)
        values = (values - peak) / temperature
        tl.store(scores + ids, values, ids < vocab)
        masses += tl.exp(values)
    tl.debug_barrier()  # the next pass may give a score to another thread
    return tl.sum(masses)


@triton.jit
def _reach(
    scores: tl.tensor, centre: tl.tensor, target: tl.tensor, COUNTS: tl.constexpr, vocab: int, SPAN: tl.constexpr
) -> tl.tensor:
    """The least distance from the centre within which tokens have the target mass (or count), and more than none.

    If there is no such distance, the largest finite one. The search is over the bits of distances, which are in the
    same order. A pass keeps a quarter of the range, so it ends within 16 passes whatever the row holds. It mostly
    ends far sooner, because the bounds also move onto the nearest distances that occur.
    """
    low, high = tl.full((), 0, tl.int32), tl.full((), _LARGEST_FINITE_BITS, tl.int32)
    target = tl.maximum(target, 1e-37)
    while low < high:
        quarter = (high - low) // 4 + 1
        within_one = tl.zeros((SPAN,), tl.float32)
        within_two, within_three = within_one, within_one
        nearest, farthest = high, tl.full((), 0, tl.int32)
        for first in range(0, vocab, SPAN):
            _, values = _read(scores, first, vocab, SPAN)
            bits = tl.abs(values - centre).to(tl.int32, bitcast=True)
            masses = 1.0 if COUNTS else tl.exp(values)
            within_one += tl.where(bits < low + quarter, masses, 0.0)
            within_two += tl.where(bits < low + 2 * quarter, masses, 0.0)
            within_three += tl.where(bits < low + 3 * quarter, masses, 0.0)
            nearest = tl.minimum(nearest, tl.min(tl.where(bits >= low, bits, high)))
            farthest = tl.maximum(farthest, tl.max(tl.where(bits <= high, bits, 0)))
        short = (tl.sum(within_one) < target).to(tl.int32)
        short += (tl.sum(within_two) < target).to(tl.int32) + (tl.sum(within_three) < target).to(tl.int32)
        high = tl.minimum(low + (short + 1) * quarter - 1, farthest)
        low = tl.maximum(low + short * quarter, nearest)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _remove_beyond(scores: tl.tensor, centre: tl.tensor, reach: tl.tensor, vocab: int, SPAN: tl.constexpr) -> tl.tensor:
    """Returns the mass that is left."""
    masses = tl.zeros((SPAN,), tl.float32)
    for first in range(0, vocab, SPAN):
        ids, values = _read(scores, first, vocab, SPAN)
        values = tl.where(tl.abs(values - centre) > reach, _REMOVED, values)
        tl.store(scores + ids, values, ids < vocab)
        masses += tl.exp(values)
    tl.debug_barrier()
    return tl.sum(masses)


@triton.jit
def _weighted_sum(scores: tl.tensor, vocab: int, SPAN: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((SPAN,), tl.float32)
    for first in range(0, vocab, SPAN):
        _, values = _read(scores, first, vocab, SPAN)
        sums += tl.exp(values) * tl.where(values == _REMOVED, 0.0, values)
    return tl.sum(sums)


@triton.jit
def _draw(scores: tl.tensor, cut: tl.tensor, vocab: int, SPAN: tl.constexpr) -> tl.tensor:
    """The token at which the running mass passes `cut`. Rounding never picks one without mass; -1 if all are."""
    chosen_first, chosen_cut = 0, cut
    for first in range(0, vocab, SPAN):
        _, values = _read(scores, first, vocab, SPAN)
        mass = tl.sum(tl.exp(values))
        if (mass > 0) & (cut >= 0):
            chosen_first, chosen_cut = first, cut
        cut -= mass
    ids, values = _read(scores, chosen_first, vocab, SPAN)
    masses = tl.exp(values)
    passed = tl.min(tl.where((masses > 0) & (tl.cumsum(masses, 0) > chosen_cut), ids, vocab))
    return tl.where(passed < vocab, passed, tl.max(tl.where(masses > 0, ids, -1)))


def logprobs(logits: Tensor, token_ids: Tensor, top_n: int) -> Logprobs:
    rows, vocab = logits.shape
    chosen, normalisers = logits.new_empty(rows), logits.new_empty(rows, 1)
    _logprobs[(rows,)](
        logits, logits.stride(0), token_ids, token_ids.stride(0), chosen, normalisers, vocab, **_launch_options(vocab)
    )
    if top_n == 0:
        return Logprobs(chosen, logits.new_empty(rows, 0, dtype=torch.int32), logits.new_empty(rows, 0))
    top, top_ids = logits.topk(top_n, dim=1)  # a radix selection, which sorts only what it keeps
    return Logprobs(chosen, top_ids.int(), top - normalisers)


@triton.jit(do_not_specialize=["logits", "logits_stride", "token_ids", "ids_stride"])
def _logprobs(
    logits: tl.tensor,
    logits_stride: int,
    token_ids: tl.tensor,
    ids_stride: int,
    chosen: tl.tensor,
    normalisers: tl.tensor,
    vocab: int,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    peak, masses = tl.full((), -3e38, tl.float32), tl.zeros((SPAN,), tl.float32)  # finite, as in attention
    for first in range(0, vocab, SPAN):
        _, values = _read(logits, first, vocab, SPAN)
        new_peak = tl.maximum(peak, tl.max(values))
        masses = masses * tl.exp(peak - new_peak) + tl.exp(values - new_peak)
        peak = new_peak
    log_mass = tl.log(tl.sum(masses))
    token = tl.load(token_ids + row * ids_stride)
    logit = tl.load(logits + token, (token >= 0) & (token < vocab), other=_REMOVED)
    tl.store(chosen + row, logit - peak - log_mass)
    tl.store(normalisers + row, peak + log_mass)
