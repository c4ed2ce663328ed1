"""When a draft model's guesses are worth their time, from measured costs and from how earlier guesses have fared.

A guess saves the time of a token if it and all those before it are right. It costs a pass of the draft model, which the
batch shares, and a row in the step. In a busy batch a token costs little more than its row, so no guess is worth it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

USUAL_HIT_RATE = 0.7
# The weights of the newest sample in moving averages.
_HIT_WEIGHT, _IDLE_WEIGHT, _CONFIDENCE_WEIGHT = 1 / 16, 1 / 128, 1 / 32
_CONFIDENCE_BINS = 10
_PRIOR_GUESSES = 3  # what the draft model's own probability counts for


class CostCurve:
    """The seconds that a model takes over so many rows: straight between the measured points, and on past the last."""

    def __init__(self, rows: Sequence[int], seconds: Sequence[float]) -> None:
        """There are at least two points. A fall from one to the next is noise."""
        self._rows, self._seconds = rows, list(accumulate(seconds, max))

    def __call__(self, rows: int) -> float:
        end = bisect_left(self._rows, rows, 1, len(self._rows) - 1)
        slope = (self._seconds[end] - self._seconds[end - 1]) / (self._rows[end] - self._rows[end - 1])
        return self._seconds[end] + slope * (rows - self._rows[end])


class Costs(NamedTuple):
    step: CostCurve
    draft_pass: CostCurve

    def largest_batch(self, most: int) -> int:
        """Up to how many sequences a draft that does well is worth a first pass."""
        good = (1 + USUAL_HIT_RATE) / 2
        sizes = takewhile(lambda size: any(Budget(self, size, size).choose([good] * size)), range(1, most + 1))
        return max(sizes, default=0)


class Budget:
    """One step's drafting. Work is added as long as it raises the expected tokens per second."""

    def __init__(self, costs: Costs, num_sequences: int, num_rows: int) -> None:
        """The rows include those of prompts, whose time the decodes are not charged with."""
        self._costs, self._rows = costs, num_rows
        self._tokens, self._seconds = float(num_sequences), costs.step(num_sequences)

    def choose(self, chances: Sequence[float]) -> list[bool]:
        """Which sequences take part in another pass, if their next guesses have these chances of being kept."""
        gains, taken = [], 0
        for chance in chances:
            gains.append(max(self._gain(chance, self._rows + taken), 0))
            taken += gains[-1] > 0
        if not taken or sum(gains) <= (seconds := self._costs.draft_pass(taken)):
            return [False] * len(gains)
        self._seconds += seconds
        return [gain > 0 for gain in gains]

    def takes(self, chance: float) -> bool:
        """Whether the step should verify a guess that has been made."""
        if self._gain(chance, self._rows) <= 0:
            return False
        self._tokens += chance
        self._seconds += self._row_seconds(self._rows)
        self._rows += 1
        return True

    def _gain(self, chance: float, rows: int) -> float:
        return chance * self._seconds / self._tokens - self._row_seconds(rows)

    def _row_seconds(self, rows: int) -> float:
        # Never quite free, or a flat stretch of the curve would take guesses that have no chance.
        return max(self._costs.step(rows + 1) - self._costs.step(rows), self._costs.step(1) / 1000)


class HitRate:
    """How often one sequence's guesses are right. It recovers slowly while none are made, which brings another try."""

    def __init__(self) -> None:
        self.value = USUAL_HIT_RATE

    def note(self, is_right: bool) -> None:
        self.value += _HIT_WEIGHT * (is_right - self.value)

    def note_idle_step(self) -> None:
        self.value += _IDLE_WEIGHT * (1 - self.value)


class Calibration:
    """How often a guess is right, by the probability that the draft model gave it. Learned from all sequences."""

    def __init__(self) -> None:
        self._chances = [(index + 0.5) / _CONFIDENCE_BINS for index in range(_CONFIDENCE_BINS)]
        self._counts = [_PRIOR_GUESSES] * _CONFIDENCE_BINS

    def chance(self, confidence: float) -> float:
        return self._chances[_bin(confidence)]

    def note(self, confidence: float, is_right: bool) -> None:
        """A plain mean at first, so that a poor draft model is soon found out."""
        index = _bin(confidence)
        self._counts[index] += 1
        self._chances[index] += max(1 / self._counts[index], _CONFIDENCE_WEIGHT) * (is_right - self._chances[index])


def _bin(confidence: float) -> int:
    return min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
