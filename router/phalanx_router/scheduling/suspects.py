"""Poison request detection: finding a sequence that crashes the shards whenever it runs.

A crash counts against every sequence in the unanswered steps, until that sequence gets a few tokens further. Most
crashes are nobody's doing, so after one, all are replayed together. After two, they are replayed one at a time.
A model's replicas share one record, since sequences move between them.
"""

from collections.abc import Collection, Container
from dataclasses import dataclass, field

from phalanx_router.scheduling.sequence import Sequence

# More than one, since a replay's prefill gives a token even to a sequence that crashes every decode step.
_ACQUITTING_TOKENS = 4
_CRASHES_TO_ISOLATE = 2
# Twice alone, so that one stray kill cannot condemn whichever suspect it happens to hit.
_LONE_CRASHES_TO_CONVICT = 2


@dataclass
class _Record:
    length: int = 0  # of the sequence at its latest crash or stall
    crashes: list[int] = field(default_factory=list)  # the replica of each
    lone_crashes: int = 0


class Suspects:
    def __init__(self) -> None:
        self._records: dict[Sequence, _Record] = {}

    def blame(self, sequences: Collection[Sequence], replica: int) -> dict[Sequence, list[int]]:
        """Count a crash against these. Returns those that are now found guilty, with the replica of each crash."""
        self._acquit()
        guilty = {}
        for sequence in sequences:
            record = self._records.setdefault(sequence, _Record())
            record.length = len(sequence.token_ids)
            record.crashes.append(replica)
            record.lone_crashes += len(sequences) == 1
            if len(record.crashes) > _CRASHES_TO_ISOLATE and record.lone_crashes >= _LONE_CRASHES_TO_CONVICT:
                guilty[sequence] = record.crashes
        return guilty

    def let_go(self, sequences: Collection[Sequence]) -> list[Sequence]:
        """Those that may leave shards which have stalled. Each may once, or one that hangs shards would hang all."""
        self._acquit()
        clear = [sequence for sequence in sequences if sequence not in self._records]
        self._records |= {sequence: _Record(len(sequence.token_ids)) for sequence in clear}
        return clear

    def isolated(self, among: Container[Sequence]) -> Sequence | None:
        """The sequence that has to run alone now, if any."""
        self._acquit()
        suspects = (each for each, record in self._records.items() if len(record.crashes) >= _CRASHES_TO_ISOLATE)
        return next((each for each in suspects if each in among), None)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def _acquit(self) -> None:
        for sequence, record in list(self._records.items()):
            if len(sequence.token_ids) >= record.length + _ACQUITTING_TOKENS:
                del self._records[sequence]
