"""The waiting queue: one line per API key, served fairly, and in order of priority within each."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from phalanx_router.scheduling.sequence import SENIORITY, Sequence


class Queue:
    def __init__(self) -> None:
        self.tokens: Counter[int] = Counter()  # by caller
        self._lines: dict[int, list[Sequence]] = {}  # none is empty

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._lines.values())

    def add(self, sequence: Sequence) -> None:
        insort(self._lines.setdefault(sequence.caller, []), sequence, key=SENIORITY)
        self.tokens[sequence.caller] += len(sequence.token_ids)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.caller]
        del line[bisect_left(line, sequence.seniority, key=SENIORITY)]
        self.tokens[sequence.caller] -= len(sequence.token_ids)
        if not line:
            del self._lines[sequence.caller]

    def in_turn(self, running: Iterable[Sequence]) -> Iterator[Sequence]:
        """The next is always from the caller with the fewest running, or among those the one that came first."""
        if len(self._lines) < 2:
            return iter(self)
        counts = Counter(sequence.caller for sequence in running)
        turns = (enumerate(line, start=counts[caller]) for caller, line in self._lines.items())
        return (sequence for _, sequence in heapq.merge(*turns, key=lambda turn: (turn[0], turn[1].arrival)))
