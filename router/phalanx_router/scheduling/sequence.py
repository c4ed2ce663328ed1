"""The scheduler's view of one stream of tokens."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Collection, MutableSequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

SENIORITY, _START = attrgetter("seniority"), attrgetter("start")
# A priority moves a sequence by so many places and no further, so a low one cannot starve.
_PLACES_PER_PRIORITY = 256


class ImageSpan(NamedTuple):
    start: int
    stop: int
    key: bytes


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: MutableSequence[int]  # the prompt, then every token emitted so far
    max_tokens: int  # the length at which it ends, if it does not stop before
    reads_cache: bool = True
    max_draft_tokens: int = 0
    caller: int = 0  # which also scopes the prefix cache: a hit would show what another caller has sent
    adapter: int = 0
    priority: int = 0
    images: list[ImageSpan] = field(default_factory=list)  # in order
    encoder_tokens: int = 0  # how many of its first tokens go through an encoder
    uncut: Collection[range] = ()  # runs of tokens that see each other or are pooled, so that no step may end in one
    is_ready: bool = True  # false while the shards have yet to encode its images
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

    @property
    def most_overrun_tokens(self) -> int:
        """By how much a step may exceed its budget for it."""
        return max(map(len, self.uncut), default=0)

    def uncut_run_at(self, position: int) -> range | None:
        """The one that a step may not end in, before this position."""
        return next((run for run in self.uncut if run.start < position < run.stop), None)

    def block_hash(self, index: int, tokens_per_block: int) -> bytes:
        """Names a full block by its caller, its adapter, its own tokens and images, and all those before them."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * tokens_per_block
            tokens = array("i", self.token_ids[start : start + tokens_per_block]).tobytes()
            before = hashes[-1] if hashes else self.caller.to_bytes(16) + self.adapter.to_bytes(16)
            first, end = (bisect_left(self.images, each, key=_START) for each in (start, start + tokens_per_block))
            images = b"".join(image.start.to_bytes(8) + image.key for image in self.images[first:end])
            hashes.append(hashlib.sha256(before + tokens + images).digest())
        return hashes[index]
