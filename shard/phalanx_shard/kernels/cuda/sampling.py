"""Sampling kernels (top-k, top-p, min-p, typical), in three launches and without sorting the vocabulary.

1. A program for each part of each row finds the part's peak, and what else the row's filters need.
2. The same grid writes the scores, less those that are sure to be filtered out. The rest are the shortlist.
3. A program for each row finds the filters' exact edges in the shortlist, picks a part by its mass, and draws from it.

A filter keeps the tokens whose score is within some distance of a centre: 0, which is the best score, or for typical
sampling the expected score. That distance is found by a search, in a few passes over the shortlist. The shortlist is
long only for top-p on a flat distribution, a top-k of thousands, or typical sampling alone.
"""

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

_LARGEST_FINITE_BITS = tl.constexpr(0x7F7FFFFF)
_CELLS = tl.constexpr(32)  # a part's tokens are dealt into so many, whose peaks give a floor for top-k
_LISTED_PER_TURN = tl.constexpr(64)  # from each part at once

# A row's notes are float32, which is exact for ids and counts. These are where each kind starts, with one per part.
_PEAK, _BEST_ID, _MASS, _LISTED, _LISTED_MASS, _CELL_PEAKS = (tl.constexpr(kind * PARTS.value) for kind in range(6))
_NOTES = tl.constexpr(_CELL_PEAKS.value + _CELLS.value * PARTS.value)

_VARYING = ["logits", "logits_stride", "settings", "settings_stride", "field_stride", "vocab", "span"]


def sample(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    parts, span = split(vocab)
    token_ids, scores = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows, vocab)
    # The ids of each part's shortlist, in order, from where the part starts.
    shortlist, notes = logits.new_empty(rows, vocab, dtype=torch.int32), logits.new_empty(rows, _NOTES.value)
    common = (settings, *settings.stride(), notes, vocab, span)
    _find_peaks[rows, parts](*common, logits, logits.stride(0))
    _write_scores[rows, parts](*common, logits, logits.stride(0), scores, shortlist)
    _filter_and_draw[(rows,)](*common, scores, shortlist, token_ids, num_warps=16)
    return token_ids, scores


@triton.jit
def _fields(draw: tl.tensor, stride: int) -> tl.tuple:
    """Those of Draw."""
    temperature, top_k, top_p = tl.load(draw), tl.load(draw + stride), tl.load(draw + 2 * stride)
    return temperature, top_k, top_p, tl.load(draw + 3 * stride), tl.load(draw + 4 * stride), tl.load(draw + 5 * stride)


@triton.jit(do_not_specialize=_VARYING)
def _find_peaks(
    settings: tl.tensor,
    settings_stride: int,
    field_stride: int,
    notes: tl.tensor,
    vocab: int,
    span: int,
    logits: tl.tensor,
    logits_stride: int,
) -> None:
    row, part, start, end = own_part(vocab, span)
    logits += row * logits_stride
    notes += row * _NOTES
    temperature, top_k, top_p, _min_p, _typical_p, _uniform = _fields(settings + row * settings_stride, field_stride)
    peaks, best = lane_peaks(logits, start, end)
    peak = tl.max(peaks)
    tl.store(notes + _PEAK + part, peak)
    tl.store(notes + _BEST_ID + part, tl.min(tl.where(peaks == peak, best, vocab)).to(tl.float32))
    if temperature != 0:
        if top_k > 0:
            cell_peaks = tl.max(tl.reshape(peaks, (TURN // _CELLS, _CELLS)), axis=0)
            tl.store(notes + _CELL_PEAKS + part * _CELLS + tl.arange(0, _CELLS), cell_peaks)
        elif top_p < 1:
            tl.store(notes + _MASS + part, part_mass(logits, peak, temperature, start, end))


@triton.jit(do_not_specialize=_VARYING)
def _write_scores(
    settings: tl.tensor,
    settings_stride: int,
    field_stride: int,
    notes: tl.tensor,
    vocab: int,
    span: int,
    logits: tl.tensor,
    logits_stride: int,
    scores: tl.tensor,
    shortlist: tl.tensor,
) -> None:
    row, part, start, end = own_part(vocab, span)
    logits += row * logits_stride
    notes += row * _NOTES
    scores += row * vocab
    temperature, top_k, top_p, min_p, typical_p, _uniform = _fields(settings + row * settings_stride, field_stride)
    if temperature == 0:
        for first in range(start, end, TURN):
            ids, values = read(logits, first, end)
            tl.store(scores + ids, values, ids < end)
    else:
        peak, floor = tl.max(of_parts(notes + _PEAK, REMOVED, vocab, span)), tl.log(min_p)
        if top_k > 0:  # top-p then needs the mass of all the k, so min-p has to wait
            floor = _top_k_floor(notes, peak, temperature, top_k, vocab, span)
        elif top_p < 1:  # all the tokens below this together have under half of the mass that top-p leaves out
            floor = tl.maximum(floor, tl.log((1 - top_p) * _whole_mass(notes, temperature, vocab, span) / (2 * vocab)))
        masses, listed = tl.zeros((TURN,), tl.float32), tl.full((), 0, tl.int32)
        for first in range(start, end, TURN):
            ids, values = read(logits, first, end)
            values = (values - peak) / temperature
            values = tl.where(values < floor, REMOVED, values)  # NaN stays, for the logprobs to show
            tl.store(scores + ids, values, ids < end)
            masses += tl.exp(values)
            if (top_k > 0) | (top_p < 1) | (typical_p < 1):
                is_listed = values > REMOVED
                places = start + listed + tl.cumsum(is_listed.to(tl.int32), 0) - 1
                tl.store(shortlist + row * vocab + places, ids, is_listed)
                listed += tl.sum(is_listed.to(tl.int32))
        tl.store(notes + _LISTED + part, listed.to(tl.float32))
        tl.store(notes + _LISTED_MASS + part, tl.sum(masses))


@triton.jit
def _whole_mass(notes: tl.tensor, temperature: tl.tensor, vocab: int, span: int) -> tl.tensor:
    peaks = of_parts(notes + _PEAK, REMOVED, vocab, span)
    return row_mass(peaks, of_parts(notes + _MASS, 0.0, vocab, span), temperature)


@triton.jit
def _top_k_floor(
    notes: tl.tensor, peak: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, vocab: int, span: int
) -> tl.tensor:
    """A score that the peaks of k cells reach, and so k tokens. It is within 1% of the highest such score."""
    cells = tl.arange(0, PARTS * _CELLS)
    peaks = tl.load(notes + _CELL_PEAKS + cells, cells // _CELLS * span < vocab, other=REMOVED)
    distances = tl.abs((peaks - peak) / temperature).to(tl.int32, bitcast=True)
    short = tl.full((), 0, tl.int32)  # the bits of a distance within which there are too few
    for bit in range(15):
        further = short + (0x40000000 >> bit)
        short = tl.where(tl.sum((distances < further).to(tl.int32)) < top_k, further, short)
    return -tl.minimum(short | 0xFFFF, _LARGEST_FINITE_BITS).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=_VARYING[2:])
def _filter_and_draw(
    settings: tl.tensor,
    settings_stride: int,
    field_stride: int,
    notes: tl.tensor,
    vocab: int,
    span: int,
    scores: tl.tensor,
    shortlist: tl.tensor,
    token_ids: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    notes += row * _NOTES
    scores += row * vocab
    temperature, top_k, top_p, min_p, typical_p, uniform = _fields(settings + row * settings_stride, field_stride)
    peaks, best = of_parts(notes + _PEAK, REMOVED, vocab, span), of_parts(notes + _BEST_ID, 0.0, vocab, span)
    token = tl.min(tl.where(peaks == tl.max(peaks), best.to(tl.int32), vocab))
    if temperature != 0:
        masses = of_parts(notes + _LISTED_MASS, 0.0, vocab, span)
        counts = of_parts(notes + _LISTED, 0.0, vocab, span).to(tl.int32)
        lists = shortlist + row * vocab + tl.arange(0, PARTS) * span
        if top_k > 0:
            masses = _remove_beyond(scores, lists, counts, 0.0, _reach(scores, lists, counts, 0.0, top_k, True))
        if top_p < 1:
            mass = tl.sum(masses)
            if top_k <= 0:
                mass = _whole_mass(notes, temperature, vocab, span)
            masses = _remove_beyond(scores, lists, counts, 0.0, _reach(scores, lists, counts, 0.0, top_p * mass, False))
        if (top_k > 0) & (min_p > 0):
            masses = _remove_beyond(scores, lists, counts, 0.0, -tl.log(min_p))
        if typical_p < 1:
            mass = tl.sum(masses)
            centre = _weighted_sum(scores, lists, counts) / mass
            reach = _reach(scores, lists, counts, centre, typical_p * mass, False)
            masses = _remove_beyond(scores, lists, counts, centre, reach)
        drawn = _draw(scores, masses, uniform, vocab, span)
        token = tl.where(drawn >= 0, drawn, token)
    tl.store(token_ids + row, token)


@triton.jit
def _read_listed(scores: tl.tensor, lists: tl.tensor, counts: tl.tensor, first: int) -> tl.tuple:
    """[parts, a turn] of ids and their scores. `lists` points to each part's shortlist, of `counts` ids."""
    places = first + tl.arange(0, _LISTED_PER_TURN)[None, :]
    is_listed = places < counts[:, None]
    ids = tl.load(lists[:, None] + places, is_listed, other=0)
    return ids, tl.load(scores + ids, is_listed, other=REMOVED)


@triton.jit
def _reach(
    scores: tl.tensor, lists: tl.tensor, counts: tl.tensor, centre: tl.tensor, target: tl.tensor, COUNTS: tl.constexpr
) -> tl.tensor:
    """The least distance from the centre within which tokens have the target mass (or count), and more than none.

    If there is no such distance, one that keeps them all. The search is over the bits of distances, which are in the
    same order. A pass keeps a quarter of the range, so it ends within 16 passes whatever the row holds. It mostly
    ends far sooner, because the bounds also move onto the nearest distances that occur.
    """
    low, high = tl.full((), 0, tl.int32), tl.full((), _LARGEST_FINITE_BITS, tl.int32)
    target, longest = tl.maximum(target, 1e-37), tl.max(counts)
    while low < high:
        quarter = (high - low) // 4 + 1
        within_one = tl.zeros((PARTS, _LISTED_PER_TURN), tl.float32)
        within_two, within_three = within_one, within_one
        nearest, farthest = high, tl.full((), 0, tl.int32)
        for first in range(0, longest, _LISTED_PER_TURN):
            _, values = _read_listed(scores, lists, counts, first)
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
def _remove_beyond(
    scores: tl.tensor, lists: tl.tensor, counts: tl.tensor, centre: tl.tensor, reach: tl.tensor
) -> tl.tensor:
    """Returns the mass that is left in each part."""
    masses = tl.zeros((PARTS, _LISTED_PER_TURN), tl.float32)
    for first in range(0, tl.max(counts), _LISTED_PER_TURN):
        ids, values = _read_listed(scores, lists, counts, first)
        is_beyond = tl.abs(values - centre) > reach
        tl.store(scores + ids, REMOVED, is_beyond & (values > REMOVED))
        masses += tl.where(is_beyond, 0.0, tl.exp(values))
    tl.debug_barrier()  # the next pass may give a score to another thread
    return tl.sum(masses, axis=1)


@triton.jit
def _weighted_sum(scores: tl.tensor, lists: tl.tensor, counts: tl.tensor) -> tl.tensor:
    sums = tl.zeros((PARTS, _LISTED_PER_TURN), tl.float32)
    for first in range(0, tl.max(counts), _LISTED_PER_TURN):
        _, values = _read_listed(scores, lists, counts, first)
        sums += tl.exp(values) * tl.where(values == REMOVED, 0.0, values)
    return tl.sum(sums)


@triton.jit
def _draw(scores: tl.tensor, masses: tl.tensor, uniform: tl.tensor, vocab: int, span: int) -> tl.tensor:
    """The token at which the running mass passes that share of the whole, or -1 if no token has mass."""
    parts, cut = tl.arange(0, PARTS), uniform * tl.sum(masses)
    part = tl.maximum(_passing(parts, masses, cut), 0)
    cut = tl.maximum(cut - tl.sum(tl.where(parts < part, masses, 0.0)), 0.0)
    token, end = tl.full((), -1, tl.int32), tl.minimum((part + 1) * span, vocab)
    for first in range(part * span, end, TURN):
        ids, values = read(scores, first, end)
        weights = tl.exp(values)
        passing = _passing(ids, weights, cut)
        token = tl.where((cut >= 0) & (passing >= 0), passing, token)
        cut -= tl.sum(weights)
    return token


@triton.jit
def _passing(ids: tl.tensor, masses: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """The first id at which the running mass passes the cut, or else the last. Never one without mass; -1 if all."""
    last = tl.max(tl.where(masses > 0, ids, -1))
    return tl.min(tl.where((masses > 0) & (tl.cumsum(masses, 0) > cut), ids, last))
