"""Waking streams a few at a time, so that the engine's next step never queues behind hundreds of writes.

Writing a token costs the router several times more than producing it. When writes fall behind, tokens wait in
their streams and share a write, and the cost per token drops just when it has to.
"""

import asyncio
from collections import deque

_WAKES_PER_TURN = 8


class Pacer:
    def __init__(self) -> None:
        self._waiting: deque[asyncio.Event] = deque()

    def set_soon(self, event: asyncio.Event) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._wake_some)
        self._waiting.append(event)

    def _wake_some(self) -> None:
        for _ in range(min(_WAKES_PER_TURN, len(self._waiting))):
            self._waiting.popleft().set()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._wake_some)
