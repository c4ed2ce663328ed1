"""A bound on the bytes that wait for callers, still arriving or still unread. Passing it evicts some."""

import time
from collections.abc import Callable

SMALL_BYTES = 64 << 10
OVERDUE_SECONDS = 5.0


class ByteBudget:
    """The largest claim is not counted, so that no limit is too low for one legal request or reply."""

    def __init__(self, limit: int, on_eviction: Callable[[], None] = lambda: None) -> None:
        self.limit, self.total = limit, 0
        self._claims: dict[Claim, None] = {}
        self._on_eviction = on_eviction

    def resize(self, claim: "Claim", size: int) -> None:
        """May evict this claim too."""
        if claim not in self._claims:
            self._claims[claim], claim.since = None, time.monotonic()
        self.total += size - claim.size
        claim.size = size
        while self.total > self.limit and self.total - max(each.size for each in self._claims) > self.limit:
            self.release(victim := self._victim(claim))
            self._on_eviction()
            victim.evict()

    def release(self, claim: "Claim") -> None:
        self._claims.pop(claim, None)
        self.total -= claim.size
        claim.size = 0

    def _victim(self, grown: "Claim") -> "Claim":
        """Slow callers go first. Among prompt ones the newcomer yields, or under overload none would ever finish."""
        due = time.monotonic() - OVERDUE_SECONDS
        suspects = [each for each in self._claims if each.since < due and each.size > SMALL_BYTES]
        if not suspects and grown.size > SMALL_BYTES:
            return grown
        return max(suspects or self._claims, key=lambda each: each.size)


class Claim:
    """What one request or reply holds of a budget. `evict` must see to it that those bytes are freed."""

    __slots__ = ("evict", "since", "size")

    def __init__(self, evict: Callable[[], object]) -> None:
        self.evict, self.size, self.since = evict, 0, 0.0
