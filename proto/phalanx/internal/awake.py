"""Timers for watchdogs, which count only the time for which this process has been able to watch.

The monotonic clock runs on while a server is stopped, its container is paused or its event loop is held up. By that
clock, all that was awaited would then be overdue at once. These count short ticks, so a pause is at most one of them.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_LONGEST_TICK_SECONDS = 1.0
_LEAST_TICKS = 4


class AwakeTimer:
    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop, self._callback = asyncio.get_running_loop(), callback
        self._tick_seconds = min(_LONGEST_TICK_SECONDS, seconds / _LEAST_TICKS)
        self._wait(seconds)

    def cancel(self) -> None:
        self._handle.cancel()

    def _wait(self, seconds: float) -> None:
        if seconds > self._tick_seconds:
            self._handle = self._loop.call_later(self._tick_seconds, self._wait, seconds - self._tick_seconds)
        else:
            self._handle = self._loop.call_later(seconds, self._callback)


@asynccontextmanager
async def awake_timeout(seconds: float | None) -> AsyncIterator[None]:
    """As `asyncio.timeout`."""
    async with asyncio.timeout(None) as timeout:
        timer = None if seconds is None else AwakeTimer(seconds, lambda: timeout.reschedule(0))
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()
