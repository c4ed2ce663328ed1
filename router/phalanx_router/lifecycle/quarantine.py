"""Remembers the requests that have crashed a model's workers, since clients send a failed request again by themselves.

The cause may pass, as a lack of memory does, so each is forgotten after a while.
"""

import math
import time
from collections.abc import Callable, Hashable

from phalanx_router.errors import InvalidRequestError

QUARANTINE_SECONDS = 600.0


class Quarantine:
    """A request is known by an outline that costs nothing, such as its size, and then by a digest of all of it.

    Each entry has cost several restarts, so there are never many.
    """

    def __init__(self, workers: str) -> None:
        self._workers = workers  # for errors
        self._expiries: dict[tuple[Hashable, bytes], float] = {}

    def add(self, outline: Hashable, digest: bytes) -> None:
        self._expiries[outline, digest] = time.monotonic() + QUARANTINE_SECONDS

    def refusal(self, field: str, outline: Hashable, digest: Callable[[], bytes]) -> InvalidRequestError | None:
        """Of a kind that clients do not retry."""
        if not self._expiries:
            return None
        now = time.monotonic()
        self._expiries = {key: expiry for key, expiry in self._expiries.items() if expiry > now}
        if all(outline != each for each, _ in self._expiries) or not (
            expiry := self._expiries.get((outline, digest()))
        ):
            return None
        seconds = math.ceil(expiry - now)
        return InvalidRequestError(field, f"has crashed {self._workers} in the same request before; wait {seconds} s")
