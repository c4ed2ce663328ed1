"""N-gram speculative decoding (prompt lookup): drafts what followed a sequence's last few tokens earlier in it.

This happens in the shards, since a router that runs a step ahead has not seen the last tokens yet. Drafts follow
from the ids alone, so every rank makes the same.
"""

_KEY_TOKENS = 3
_FIRST_DRAFT_TOKENS = 2
_LONGEST_PAUSE_STEPS = 64


class NgramProposer:
    """Drafts grow while they are accepted whole, and pause for twice as long after each complete miss."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # a key -> the position after its latest occurrence
        self._indexed_tokens = _KEY_TOKENS
        self._distance = 0  # how far back the text that is being copied lies
        self._draft_tokens = _FIRST_DRAFT_TOKENS
        self._pause_steps = self._steps_to_wait = 0

    def propose(self, token_ids: list[int], most: int) -> list[int]:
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
        return token_ids[source : source + min(most, self._draft_tokens)]

    def learn(self, drafted: int, accepted: int) -> None:
        self._draft_tokens = max(_FIRST_DRAFT_TOKENS, 2 * drafted if accepted == drafted else accepted)
        self._pause_steps = 0 if accepted else min(2 * self._pause_steps or 1, _LONGEST_PAUSE_STEPS)
        self._steps_to_wait = self._pause_steps
