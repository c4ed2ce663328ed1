"""How the sampling and logprob kernels split a row of logits among programs, and the sums that they share.

The split follows from the vocabulary's size alone, and the parts are combined in one order, so a row's results do not
depend on the batch. No constant of a kernel follows from that size, so another vocabulary compiles nothing.
"""

from functools import cache

import triton
import triton.language as tl

PARTS = tl.constexpr(64)  # the most that a row has
TURN = tl.constexpr(1024)  # the tokens that a program reads at a time
REMOVED = tl.constexpr(-float("inf"))


@cache
def split(vocab: int) -> tuple[int, int]:
    """How many parts a row has, and the tokens in each but the last, which are whole turns."""
    span = triton.cdiv(vocab, PARTS.value * TURN.value) * TURN.value
    return triton.cdiv(vocab, span), span


@triton.jit
def own_part(vocab: int, span: int) -> tl.tuple:
    """In a grid of rows by parts: the program's row and part, and the ids where the part starts and ends."""
    part = tl.program_id(1)
    return tl.program_id(0).to(tl.int64), part, part * span, tl.minimum((part + 1) * span, vocab)


@triton.jit
def read(row: tl.tensor, first: int, end: int) -> tl.tuple:
    ids = first + tl.arange(0, TURN)
    return ids, tl.load(row + ids, ids < end, other=REMOVED)


@triton.jit
def lane_peaks(logits: tl.tensor, start: int, end: int) -> tl.tuple:
    """For each place in a turn, the largest logit and its first id. NaN never wins, and the id is 0 if nothing does."""
    peaks, best = tl.full((TURN,), REMOVED, tl.float32), tl.zeros((TURN,), tl.int32)
    for first in range(start, end, TURN):
        ids, values = read(logits, first, end)
        best = tl.where(values > peaks, ids, best)
        peaks = tl.where(values > peaks, values, peaks)
    return peaks, best


@triton.jit
def part_mass(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor, start: int, end: int) -> tl.tensor:
    """The sum of exponentials, relative to the part's own peak."""
    masses, peak = tl.zeros((TURN,), tl.float32), tl.where(peak == REMOVED, 0.0, peak)
    for first in range(start, end, TURN):
        _, values = read(logits, first, end)
        masses += tl.exp((values - peak) / temperature)
    return tl.sum(masses)


@triton.jit
def of_parts(values: tl.tensor, other: tl.constexpr, vocab: int, span: int) -> tl.tensor:
    """Loads one number for each part, and `other` for the parts that this vocabulary lacks."""
    parts = tl.arange(0, PARTS)
    return tl.load(values + parts, parts * span < vocab, other=other)


@triton.jit
def row_mass(peaks: tl.tensor, masses: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """The same sum for the whole row, relative to its peak, from those of its parts."""
    return tl.sum(masses * tl.exp((peaks - tl.max(peaks)) / temperature))
