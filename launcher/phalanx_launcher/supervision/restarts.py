"""The restart budget: how often the router or a worker group may be restarted, with exponential backoff."""

import asyncio
import logging
import time

from phalanx.internal.errors import FatalError

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0


class RestartBudget:
    def __init__(self, max_restarts: int, window_seconds: float) -> None:
        self._max_restarts, self._window_seconds = max_restarts, window_seconds
        self._times: list[float] = []
        self._next_pause_seconds = 0.0

    async def pause(self, what: str, cause: str) -> None:
        """Returns when it is time for the restart."""
        seconds = self.spend(cause, time.monotonic())
        logger.warning(f"restarting {what}: {cause}", extra={"pause_seconds": seconds})
        await asyncio.sleep(seconds)

    def spend(self, cause: str, now: float) -> float:
        """Returns the seconds to wait before the restart, or raises FatalError if there is to be none."""
        self._times = [then for then in self._times if now - then < self._window_seconds]
        if len(self._times) >= self._max_restarts:
            used = f"{len(self._times)} restart{'s' * (len(self._times) != 1)} within {self._window_seconds:g} s"
            raise FatalError(f"{cause}; giving up after {used} (--max-restarts)")
        self._times.append(now)
        pause = self._next_pause_seconds
        self._next_pause_seconds = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        return pause

    def note_ready(self) -> None:
        self._next_pause_seconds = 0.0

    def refund(self, count: int) -> None:
        """For crashes that one request caused, or a caller could end the server by sending it again."""
        self._times = self._times[: max(0, len(self._times) - count)]
