"""A bound on the bytes that wait for callers, still arriving or still unread. Passing it evicts some."""

import time
from collections.abc import Callable

SMALL_BYTES = 64 << 10
OVERDUE_SECONDS = 5.0


class ByteClaim:
    """What one request or reply holds of a budget. `evict` must see to it that those bytes are freed."""

    __slots__ = ("evict", "since", "size")

    def __init__(self, evict: Callable[[], object]) -> None:
        self.evict, self.size, self.since = evict, 0, 0.0


class ByteBudget:
    """Evicts only what is overdue, largest first. Its owner has to keep more from coming while it is over its limit.

    The largest claim is not counted, so that no limit is too low for one legal request or reply.
    """

    def __init__(self, limit: int, on_eviction: Callable[[], None] = lambda: None) -> None:
        self.limit, self.total = limit, 0
        self._claims: dict[ByteClaim, None] = {}
        self._on_eviction = on_eviction

    def resize(self, claim: ByteClaim, size: int) -> None:
        """May evict this claim too."""
        if claim not in self._claims:
            self._claims[claim], claim.since = None, time.monotonic()
        self.total += size - claim.size
        claim.size = size
        self.make_room(claim)

    def release(self, claim: ByteClaim) -> None:
        self._claims.pop(claim, None)
        self.total -= claim.size
        claim.size = 0

    def make_room(self, grown: ByteClaim | None = None) -> bool:
        """Whether it is within its limit now."""
        while self.total > self.limit and self.total - max(each.size for each in self._claims) > self.limit:
            if (victim := self._victim(grown)) is None:
                return False
            self.release(victim)
            self._on_eviction()
            victim.evict()
        return True

    def _victim(self, grown: ByteClaim | None) -> ByteClaim | None:
        due = time.monotonic() - OVERDUE_SECONDS
        return max((each for each in self._claims if each.since < due), key=_size, default=None)


class StrictByteBudget(ByteBudget):
    """Never stays over its limit. Small claims go last."""

    def _victim(self, grown: ByteClaim | None) -> ByteClaim | None:
        """Among prompt callers the newcomer yields, or under overload none would ever finish."""
        for victim in (super()._victim(grown), grown):
            if victim is not None and victim.size > SMALL_BYTES:
                return victim
        return max(self._claims, key=_size)


def _size(claim: ByteClaim) -> int:
    return claim.size
