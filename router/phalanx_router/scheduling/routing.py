"""Prefix-aware routing: a sequence goes to the replica with most of its prefix, unless that one is much busier."""

from collections import Counter
from itertools import count

from phalanx_router.scheduling.scheduler import Scheduler
from phalanx_router.scheduling.sequence import Sequence

# Much busier is a quarter more sequences than the least busy one has, and two more than that; or being
# full while another has room.
_LOAD_FACTOR, _LOAD_MARGIN = 1.25, 2


class Routing:
    def __init__(self, schedulers: list[Scheduler], by_prefix: bool) -> None:
        """Otherwise replicas take turns."""
        self._schedulers = schedulers
        self._by_prefix = by_prefix and len(schedulers) > 1
        self._turns = count(1)
        self._last_turns = [0] * len(schedulers)
        # Blocks that a replica's sequences will put in its cache, so that prompts which arrive together stay together.
        self._coming: list[Counter[bytes]] = [Counter() for _ in schedulers]
        self._promises: dict[Sequence, tuple[int, list[bytes]]] = {}

    def place(self, sequence: Sequence, candidates: list[int]) -> int:
        """The caller adds the sequence to that scheduler, and calls `forget` when it leaves."""
        candidates = sorted(candidates, key=self._last_turns.__getitem__)
        chosen = candidates[0]
        if self._by_prefix:
            hashes = self._schedulers[0].reusable_hashes(sequence)
            wanted = hashes if sequence.reads_cache else []
            roomy = [each for each in candidates if self._schedulers[each].has_room_for(sequence)]
            loads = {each: self._schedulers[each].num_sequences for each in roomy or candidates}
            most = _LOAD_FACTOR * min(loads.values()) + _LOAD_MARGIN
            chosen = min(
                (each for each in loads if loads[each] <= most),
                key=lambda each: (-self._blocks_held(each, wanted), loads[each]),
            )
            self._coming[chosen].update(hashes)
            self._promises[sequence] = chosen, hashes
        self._last_turns[chosen] = next(self._turns)
        return chosen

    def forget(self, sequence: Sequence) -> None:
        replica, hashes = self._promises.pop(sequence, (0, []))
        coming = self._coming[replica]
        for block_hash in hashes:
            coming[block_hash] -= 1
            if not coming[block_hash]:
                del coming[block_hash]

    def _blocks_held(self, replica: int, hashes: list[bytes]) -> int:
        pool, coming = self._schedulers[replica].pool, self._coming[replica]
        misses = (index for index, each in enumerate(hashes) if each not in coming and pool.find(each) is None)
        return next(misses, len(hashes))
