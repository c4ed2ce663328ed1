"""Paces arriving requests, so that the engine's next step and its streams never queue behind thousands of them.

An event loop runs all that is ready before it looks at its sockets again. So a burst has to be kept from being ready.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_COST_PER_TURN = 4  # starting a request costs 1, and takes some tenths of a millisecond
_BYTES_PER_COST = 16 << 10  # of a body, which is about to be parsed

_Job = tuple[int, Callable[[], None]]


class RequestPacer:
    def __init__(self) -> None:
        self._started: deque[_Job] = deque()  # these go first, so that few requests are ever half done
        self._new: deque[_Job] = deque()
        self._spent = 0

    @property
    def has_room(self) -> bool:
        return self._spent < _COST_PER_TURN

    def start(self, job: Callable[[], None]) -> None:
        """Calls it now, or in a later turn of the loop."""
        if self.has_room:
            self._spend(1)
            job()
        else:
            self._new.append((1, job))

    async def wait_to_parse(self, size: int) -> None:
        cost = 1 + size // _BYTES_PER_COST
        if self.has_room:
            self._spend(cost)
        else:
            self._started.append((cost, (turn := asyncio.Event()).set))
            await turn.wait()

    def _spend(self, cost: int) -> None:
        if not self._spent:
            asyncio.get_running_loop().call_soon(self._begin_turn)
        self._spent += cost

    def _begin_turn(self) -> None:
        self._spent = 0
        while self.has_room and (jobs := self._started or self._new):
            cost, job = jobs.popleft()
            self._spend(cost)
            job()
