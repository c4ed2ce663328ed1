"""Finding a sequence that crashes the shards whenever it runs.

A crash counts against every sequence in the unanswered steps, until that sequence gets a few tokens further. Most
crashes are nobody's doing, so after one, all are replayed together. After two, they are replayed one at a time.
"""

from collections.abc import Collection
from dataclasses import dataclass

from phalanx_router.scheduling.sequence import Sequence

# More than one, since a replay's prefill gives a token even to a sequence that crashes every decode step.
_ACQUITTING_TOKENS = 4
_CRASHES_TO_ISOLATE = 2
# Twice alone, so that one stray kill cannot condemn whichever suspect it happens to hit.
_LONE_CRASHES_TO_CONVICT = 2


@dataclass
class _Record:
    length: int = 0  # of the sequence at its latest crash
    crashes: int = 0
    lone_crashes: int = 0


class Suspects:
    def __init__(self) -> None:
        self._records: dict[Sequence, _Record] = {}

    def blame(self, sequences: Collection[Sequence]) -> dict[Sequence, int]:
        """Count a crash against these. Returns those that are now found guilty, with how many crashes they caused."""
        self._acquit()
        guilty = {}
        for sequence in sequences:
            record = self._records.setdefault(sequence, _Record())
            record.length = len(sequence.token_ids)
            record.crashes += 1
            record.lone_crashes += len(sequences) == 1
            if record.crashes > _CRASHES_TO_ISOLATE and record.lone_crashes >= _LONE_CRASHES_TO_CONVICT:
                guilty[sequence] = record.crashes
        return guilty

    def isolated(self) -> Sequence | None:
        """The sequence that has to run alone now, if any."""
        self._acquit()
        return next((each for each, record in self._records.items() if record.crashes >= _CRASHES_TO_ISOLATE), None)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def _acquit(self) -> None:
        for sequence, record in list(self._records.items()):
            if len(sequence.token_ids) >= record.length + _ACQUITTING_TOKENS:
                del self._records[sequence]
