"""Throttles stream writes, so that the engine's next step never queues behind hundreds of them.

Writing a token costs the router several times more than producing it, so writes get at most half of its time. When
they fall behind, tokens wait in their streams and share a write, and the cost per token drops just when it has to.
"""

import asyncio
import time
from collections import deque

_WAKES_PER_TURN = 8
_SHORTEST_REST_SECONDS = 0.001  # the resolution of the loop's timers


class StreamThrottle:
    def __init__(self) -> None:
        self._waiting: deque[asyncio.Event] = deque()
        self._is_waking = False

    def set_soon(self, event: asyncio.Event) -> None:
        self._waiting.append(event)
        if not self._is_waking:
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._wake_some)

    async def next_turn(self) -> None:
        """For a writer that has more to write."""
        self.set_soon(event := asyncio.Event())
        await event.wait()

    def _wake_some(self, busy_since: float | None = None) -> None:
        """Each call runs right after the writes that the last one woke."""
        loop, now = asyncio.get_running_loop(), time.perf_counter()
        busy_since = busy_since or now
        if not self._waiting:
            self._is_waking = False
        elif now - busy_since >= _SHORTEST_REST_SECONDS:
            loop.call_later(min(now - busy_since, 2 * _SHORTEST_REST_SECONDS), self._wake_some)
        else:
            for _ in range(min(_WAKES_PER_TURN, len(self._waiting))):
                self._waiting.popleft().set()
            loop.call_soon(self._wake_some, busy_since)
