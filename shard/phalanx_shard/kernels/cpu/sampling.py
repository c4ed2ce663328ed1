"""Sampling kernels (top-k, top-p, min-p, typical) and logprobs, a row at a time, without sorting the vocabulary."""

import math
from typing import NamedTuple

import numpy as np

from phalanx_shard.kernels.cpu.jit import device_function
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    any_less,
    exp,
    fma,
    if_less,
    lane_max,
    lane_sum,
    larger,
    load,
    load_within,
    round_up,
    row_max,
    splat,
    store,
)

WORKSPACE_ROWS = 2


class SampleArguments(NamedTuple):
    logits: Matrix
    settings: Matrix
    token_ids: Ints
    scores: Matrix
    workspace: Matrix


def sample(address: int, column: int, row: int, end: int, rows: int, thread: int) -> None:
    all_logits, all_settings, token_ids, all_scores, workspace = arguments(SampleArguments, address)
    logits, settings, scores = row_of(all_logits, row), row_of(all_settings, row), row_of(all_scores, row)
    temperature, top_k, top_p, min_p, typical_p = settings[0], settings[1], settings[2], settings[3], settings[4]
    weights, keys = row_of(workspace, WORKSPACE_ROWS * thread), row_of(workspace, WORKSPACE_ROWS * thread + 1)
    vocab = all_logits.width
    width = round_up(vocab, LANES)  # the lanes past the vocabulary hold removed tokens

    peak = row_max(logits, vocab)
    for index in range(0, width, LANES):
        store(scores + index, (load_within(logits, index, vocab, -math.inf) - peak) / (temperature or 1.0))
    if temperature == 0:
        token_ids[row] = _first_maximum(scores, width)
        return

    if 0 < top_k < vocab:
        for index in range(0, width, LANES):
            store(weights + index, if_less(-math.inf, load(scores + index), 1.0, 0.0))
        _remove_below(_edge(scores, weights, width, top_k), scores, scores, weights, width)
    total = _exponentiate(scores, weights, width)
    if top_p < 1:
        total = _remove_below(_edge(scores, weights, width, top_p * total), scores, scores, weights, width)
    if min_p > 0:
        total = _remove_below(min_p, weights, scores, weights, width)
    if typical_p < 1:
        _typicality(scores, weights, total, keys, width)
        _remove_below(_edge(keys, weights, width, typical_p * total), keys, scores, weights, width)
    token_ids[row] = _draw(weights, width, settings[5])


@device_function
def _first_maximum(scores: Floats, width: int) -> int:
    """The scores have been shifted so that their maximum is 0."""
    for start in range(0, width, LANES):
        if any_less(-1e-30, load(scores + start)):
            for index in range(start, start + LANES):
                if scores[index] == 0:
                    return index
    return 0


@device_function
def _exponentiate(scores: Floats, weights: Floats, width: int) -> float:
    sums = splat(0.0)
    for index in range(0, width, LANES):
        values = exp(load(scores + index))
        store(weights + index, values)
        sums += values
    total: float = lane_sum(sums)
    return total


@device_function
def _edge(keys: Floats, masses: Floats, width: int, target: float) -> float:
    """The largest key such that the tokens at or above it have the target mass, or else the smallest key.

    Bisects between two keys, moving each bound onto the nearest key, until they meet. Massless tokens do not count.
    """
    lows, highs = splat(-math.inf), splat(-math.inf)  # lows are negated, so that both are maxima
    for index in range(0, width, LANES):
        values, mass = load(keys + index), load(masses + index)
        lows = larger(lows, if_less(0.0, mass, 0.0 - values, -math.inf))
        highs = larger(highs, if_less(0.0, mass, values, -math.inf))
    low: float = -lane_max(lows)
    high: float = lane_max(highs)
    while low < high:
        middle = np.float32(low / 2 + high / 2)
        if not middle > low:
            middle = np.float32(high)
        sums, above, below = splat(0.0), splat(math.inf), splat(-math.inf)
        for index in range(0, width, LANES):
            values = load(keys + index)
            sums += if_less(values, middle, 0.0, load(masses + index))
            upper = if_less(values, middle, math.inf, values)
            above, below = (
                if_less(upper, above, upper, above),
                larger(below, if_less(values, middle, values, -math.inf)),
            )
        mass = lane_sum(sums)
        if mass >= target and mass > 0:
            low = -lane_max(0.0 - above)
        else:
            high = lane_max(below)
    return low


@device_function
def _remove_below(edge: float, keys: Floats, scores: Floats, weights: Floats, width: int) -> float:
    """Remove the tokens whose key is below the edge, and return the weight that is left."""
    sums = splat(0.0)
    for index in range(0, width, LANES):
        values = load(keys + index)
        kept = if_less(values, edge, 0.0, load(weights + index))
        store(scores + index, if_less(values, edge, -math.inf, load(scores + index)))
        store(weights + index, kept)
        sums += kept
    total: float = lane_sum(sums)
    return total


@device_function
def _typicality(scores: Floats, weights: Floats, total: float, keys: Floats, width: int) -> None:
    """-|surprise - entropy|, which is minus the distance of a score from the expected score."""
    sums = splat(0.0)
    for index in range(0, width, LANES):
        values = load(weights + index)
        sums = fma(values, if_less(0.0, values, load(scores + index), 0.0), sums)
    expected = lane_sum(sums) / total
    for index in range(0, width, LANES):
        distance = load(scores + index) - expected
        store(keys + index, if_less(distance, 0.0, distance, 0.0 - distance))


@device_function
def _draw(weights: Floats, width: int, uniform: float) -> int:
    total = 0.0
    for start in range(0, width, LANES):
        total += lane_sum(load(weights + start))
    left, token = uniform * total, 0
    for start in range(0, width, LANES):
        mass = lane_sum(load(weights + start))
        if left < mass:
            # Rounding may leave a little over at the end of these lanes; the last possible token takes it.
            for index in range(start, start + LANES):
                if weights[index] > 0 and left >= 0:
                    token = index
                    left -= weights[index]
            return token
        left -= mass
    return token


class LogprobsArguments(NamedTuple):
    logits: Matrix
    token_ids: Ints
    chosen: Floats
    top_n: int
    top_ids: Ints
    top: Floats


def logprobs(address: int, column: int, row: int, end: int, rows: int, thread: int) -> None:
    all_logits, token_ids, chosen, top_n, all_top_ids, all_top = arguments(LogprobsArguments, address)
    logits, vocab = row_of(all_logits, row), all_logits.width
    peak, sums = row_max(logits, vocab), splat(0.0)
    for index in range(0, vocab, LANES):
        sums += exp(load_within(logits, index, vocab, -math.inf) - peak)
    normaliser = peak + math.log(np.float64(lane_sum(sums)))
    chosen[row] = logits[token_ids[row]] - normaliser
    if top_n == 0:
        return

    top_ids, top = all_top_ids + row * top_n, all_top + row * top_n
    for place in range(top_n):
        top_ids[place], top[place] = 0, -math.inf
    for start in range(0, vocab, LANES):
        if any_less(top[top_n - 1], load_within(logits, start, vocab, -math.inf)):
            for token in range(start, min(start + LANES, vocab)):
                _insert(top_ids, top, top_n, token, logits[token])
    for place in range(top_n):
        top[place] -= normaliser


@device_function
def _insert(top_ids: Ints, top: Floats, top_n: int, token: int, logit: float) -> None:
    place = top_n
    while place > 0 and top[place - 1] < logit:
        if place < top_n:
            top_ids[place], top[place] = top_ids[place - 1], top[place - 1]
        place -= 1
    if place < top_n:
        top_ids[place], top[place] = token, logit
