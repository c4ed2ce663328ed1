"""The scheduler's view of one stream of tokens."""

import hashlib
from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from operator import attrgetter

SENIORITY = attrgetter("seniority")
# A priority moves a sequence by so many places and no further, so a low one cannot starve.
_PLACES_PER_PRIORITY = 256


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: MutableSequence[int]  # the prompt, then every token emitted so far
    max_tokens: int  # the length at which it ends, if it does not stop before
    reads_cache: bool = True
    max_draft_tokens: int = 0
    caller: int = 0  # which also scopes the prefix cache: a hit would show what another caller has sent
    adapter: int = 0
    priority: int = 0
    arrival: int = 0  # from 1, once it has been queued
    seniority: tuple[int, int] = (0, 0)  # lower is older; no two are equal
    passed_over_steps: int = 0

    # The rest describes the current admission, and is lost on preemption.
    admission: int | None = None
    computed_tokens: int = 0  # steps that are still running included, as if all their drafts were right
    cached_tokens: int = 0  # how many of them were found in the prefix cache
    is_prefilling: bool = True
    blocks: list[int] = field(default_factory=list)  # column by column, an entry for each cache group
    settled_columns: int = 0  # that are full, in steps that have come back
    resume_columns: tuple[int, int] = (0, 0)  # where others may go on: after a shared prefix, and after the prompt

    _block_hashes: list[bytes] = field(default_factory=list)

    def arrive(self, arrival: int) -> None:
        self.arrival, self.seniority = arrival, (arrival + _PLACES_PER_PRIORITY * self.priority, arrival)

    def block_hash(self, index: int, tokens_per_block: int) -> bytes:
        """Names a full block by its caller, its adapter, its own tokens and all those before them."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * tokens_per_block
            tokens = array("i", self.token_ids[start : start + tokens_per_block]).tobytes()
            before = hashes[-1] if hashes else self.caller.to_bytes(16) + self.adapter.to_bytes(16)
            hashes.append(hashlib.sha256(before + tokens).digest())
        return hashes[index]
