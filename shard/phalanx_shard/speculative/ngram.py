"""N-gram speculative decoding (prompt lookup): drafts what followed a sequence's last few tokens earlier in it."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.execution.sequence import SequenceState
from phalanx_shard.speculative.drafter import Drafter, count_right

_KEY_TOKENS = 3
_FIRST_DRAFT_TOKENS = 2
_LONGEST_PAUSE_STEPS = 64


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._proposers: WeakKeyDictionary[SequenceState, NgramProposer] = WeakKeyDictionary()

    def propose(self, limits: Mapping[SequenceState, int], step: pb.Step) -> Mapping[SequenceState, list[int]]:
        for sequence in limits:
            if sequence not in self._proposers:
                self._proposers[sequence] = NgramProposer()
        return {each: self._proposers[each].propose(each.token_ids, limit) for each, limit in limits.items()}


class NgramProposer:
    """Its drafts grow while they are accepted whole, and pause for twice as long after each complete miss."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # a key -> the position after its latest occurrence
        self._indexed_tokens = _KEY_TOKENS
        self._distance = 0  # how far back the text that is being copied lies
        self._draft_tokens = _FIRST_DRAFT_TOKENS
        self._pause_steps = self._steps_to_wait = 0
        self._draft: list[int] = []  # the last one, until it has been judged
        self._draft_position = 0

    def propose(self, token_ids: list[int], most: int) -> list[int]:
        if self._draft:
            self._learn(len(self._draft), count_right(self._draft, token_ids[self._draft_position :]))
            self._draft = []
        if self._steps_to_wait:
            self._steps_to_wait -= 1
            return []
        length = len(token_ids)
        for position in range(self._indexed_tokens, length):
            self._follower[tuple(token_ids[position - _KEY_TOKENS : position])] = position
        self._indexed_tokens = max(self._indexed_tokens, length)

        key, source = token_ids[-_KEY_TOKENS:], length - self._distance
        # Keep to the passage that has been right so far: the latest occurrence may go on differently.
        if not self._distance or token_ids[source - _KEY_TOKENS : source] != key:
            source = self._follower.get(tuple(key), length)
            self._distance = length - source
        self._draft, self._draft_position = token_ids[source : source + min(most, self._draft_tokens)], length
        return self._draft

    def _learn(self, drafted: int, accepted: int) -> None:
        self._draft_tokens = max(_FIRST_DRAFT_TOKENS, 2 * drafted if accepted == drafted else accepted)
        self._pause_steps = 0 if accepted else min(2 * self._pause_steps or 1, _LONGEST_PAUSE_STEPS)
        self._steps_to_wait = self._pause_steps
