"""The drafter interface: what guesses the next tokens of sequences, for a step to verify.

A step samples every position as usual and keeps a guess only if it is the sampled token, so no drafter can change an
answer. Rank 0 drafts, since a router that runs a step ahead has not seen the last tokens yet.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.execution.sequence import SequenceState


class Drafter(ABC):
    """A sequence that is admitted again is a new `SequenceState`, so what is kept by sequence starts afresh."""

    @abstractmethod
    def propose(self, limits: Mapping[SequenceState, int], step: pb.Step) -> Mapping[SequenceState, list[int]]:
        """Guess up to so many tokens after each sequence's `token_ids`, which are up to date. Some may be left out."""

    def open(self, vocab_size: int) -> None:  # noqa: B027
        """All sequences and blocks are gone. Guesses have to be below this size."""

    def note_step(self, step: pb.Step) -> None:  # noqa: B027
        """Called for every step, before its proposal if it has one."""


def count_right(guesses: Sequence[int], sampled: Sequence[int]) -> int:
    """How many guesses came before the first wrong one."""
    pairs = zip(guesses, sampled, strict=False)
    return next(
        (index for index, (guess, token) in enumerate(pairs) if guess != token), min(len(guesses), len(sampled))
    )
