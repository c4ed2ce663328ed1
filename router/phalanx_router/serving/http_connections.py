"""Accepts HTTP connections up to a limit, and sheds those that only wait for their callers to make room for more."""

import asyncio
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from typing import NoReturn

from phalanx_router.api.common.intake import RepeatedWarning

# Longer than clients and load balancers keep an idle connection, or they would reuse one as it closes.
IDLE_SECONDS = 650
UNREAD_SECONDS = 60.0
_SWEEP_SECONDS = 1.0
_RETRY_SECONDS = 0.02
_ACCEPTS_PER_TURN = 16
_SHARE_FOR_ANSWERS = 7 / 8  # the rest is left for probes


class Phase(Enum):
    IDLE = auto()  # also until a request's head is whole
    RECEIVING = auto()
    UNREAD = auto()
    QUEUED = auto()  # for its turn to be parsed
    ANSWERING = auto()


# In the order of shedding, each with the time for which it is spared. A new connection has yet to send its request.
_GRACE_SECONDS = {Phase.IDLE: 0.25, Phase.RECEIVING: 1.0, Phase.UNREAD: 1.0}


class Slot:
    """One connection's place in the table."""

    def __init__(self, table: dict[Phase, OrderedDict["Slot", float]]) -> None:
        self.abort: Callable[[], object] = lambda: None
        self.count_unread: Callable[[], int] = int
        self.unread_bytes = 0  # at the last look
        self.phase: Phase | None = Phase.IDLE
        self._table = table
        table[Phase.IDLE][self] = time.monotonic()

    def enter(self, phase: Phase | None) -> None:
        """None is for good. Entering a phase again starts its time anew."""
        if self.phase is not None:
            del self._table[self.phase][self]
            self.phase = phase
            if phase is not None:
                self._table[phase][self] = time.monotonic()

    def close(self) -> None:
        self.abort()
        self.release()

    def release(self) -> None:
        self.enter(None)
        self.abort, self.count_unread = lambda: None, int  # they lead back here, and would wait for a collection


class HttpConnections:
    """Those of all HTTP ports. Accepting them here, and not in uvicorn, also covers TLS handshakes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._table: dict[Phase, OrderedDict[Slot, float]] = {phase: OrderedDict() for phase in Phase}
        self._opening: set[asyncio.Task[None]] = set()
        self._full = f"the server is at its limit of {limit} HTTP connections (--max-connections)"
        self._warn_of_shedding = RepeatedWarning(f"{self._full}, and closes those that wait for their callers")
        self._warn_of_failure = RepeatedWarning("cannot accept an HTTP connection")
        self._warn_of_stall = RepeatedWarning(f"closed a connection that had read nothing for {UNREAD_SECONDS:g} s")

    def __len__(self) -> int:
        return sum(map(len, self._table.values()))

    @property
    def refusal(self) -> str | None:
        """Connections that wait for an answer are never shed, so they must not take every place."""
        return self._full if len(self._table[Phase.ANSWERING]) > _SHARE_FOR_ANSWERS * self._limit else None

    async def accept(
        self, listener: socket.socket, new_protocol: Callable[[Slot], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> NoReturn:
        listener.setblocking(False)
        while True:
            await _readable(listener)
            for _ in range(_ACCEPTS_PER_TURN):
                if len(self) >= self._limit and not self._shed():
                    await asyncio.sleep(_RETRY_SECONDS)  # meanwhile, callers wait in the kernel's backlog
                    break
                try:
                    connection, _ = listener.accept()
                except (BlockingIOError, ConnectionAbortedError):
                    break
                except OSError as error:  # such as too many open files
                    self._warn_of_failure(cause=str(error))
                    self._shed()
                    await asyncio.sleep(_RETRY_SECONDS)
                    break
                self._open(connection, new_protocol, tls)
                if len(self) >= self._limit:
                    break  # nobody is shed before another caller is known to wait

    async def sweep(self) -> NoReturn:
        """uvicorn times neither a connection that never finishes a request, nor one that stops reading."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            while slot := self._oldest(Phase.IDLE, IDLE_SECONDS):
                slot.close()
            for slot in list(self._table[Phase.UNREAD]):
                before, slot.unread_bytes = slot.unread_bytes, slot.count_unread()
                if slot.unread_bytes != before:
                    slot.enter(Phase.UNREAD)
            while slot := self._oldest(Phase.UNREAD, UNREAD_SECONDS):
                self._warn_of_stall()
                slot.close()

    def _open(
        self, connection: socket.socket, new_protocol: Callable[[Slot], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        loop, slot = asyncio.get_running_loop(), Slot(self._table)

        async def connect() -> None:
            try:
                await loop.connect_accepted_socket(lambda: new_protocol(slot), connection, ssl=tls)
            except OSError:  # the handshake failed, or the caller left
                slot.release()

        task = loop.create_task(connect())
        slot.abort = task.cancel  # until the protocol has a transport
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _shed(self) -> bool:
        for phase, seconds in _GRACE_SECONDS.items():
            if slot := self._oldest(phase, seconds):
                self._warn_of_shedding(phase=phase.name.lower())
                slot.close()
                return True
        return False

    def _oldest(self, phase: Phase, least_seconds: float) -> Slot | None:
        for slot, since in self._table[phase].items():
            return slot if time.monotonic() - since > least_seconds else None
        return None


async def _readable(listener: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener.fileno(), is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(listener.fileno())
