"""Sheds gRPC connections that have no call, so that a probe finds room below gRPC's own limit on connections.

gRPC accepts connections by itself and has no way to list or close one, so they are found among the open files.
"""

import asyncio
import os
import socket
import stat
import time
from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from typing import NoReturn
from urllib.parse import unquote

from phalanx_router.api.common.intake import RepeatedWarning

_SWEEP_SECONDS = 0.25
_FILES_PER_TURN = 128

Peer = tuple[str, int]


def peer_of(described: str) -> Peer:
    """From gRPC's `ipv4:HOST:PORT` or `ipv6:[HOST]:PORT`."""
    host, _, port = unquote(described).partition(":")[2].rpartition(":")
    return _peer(host.strip("[]"), int(port) if port.isdecimal() else 0)


def _peer(host: str, port: int) -> Peer:
    return host.partition("%")[0].removeprefix("::ffff:"), port


class GrpcConnections:
    def __init__(self, limit: int, others: Sized) -> None:
        """`others` are connections that are known not to be gRPC's."""
        self.limit, self._others = limit, others
        self._calls: Counter[Peer] = Counter()
        self._idle_since: dict[Peer, float] = {}  # only while there are many connections
        self._unwanted: set[Peer] = set()
        full = f"the server is at its limit of {limit} gRPC connections (--max-connections)"
        self._warn_of_shedding = RepeatedWarning(f"{full}, and closes those that have no call")

    def begin_call(self, peer: Peer) -> None:
        self._calls[peer] += 1
        self._idle_since.pop(peer, None)

    def end_call(self, peer: Peer) -> None:
        self._calls[peer] -= 1
        if not self._calls[peer]:
            del self._calls[peer]

    def close_soon(self, peer: Peer) -> None:
        """With all of its calls. Nothing else makes gRPC let go of a message that it has begun to send."""
        self._unwanted.add(peer)

    async def sweep(self, port: int) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            files: list[str] = []
            with suppress(OSError):  # listing them takes one more
                files = os.listdir("/dev/fd")  # noqa: PTH208 - a Path for each of thousands is too slow
            if not self._unwanted and len(files) - len(self._others) <= self.limit:
                self._idle_since.clear()
                continue
            unwanted, self._unwanted = self._unwanted, set()
            found: dict[Peer, int] = {}
            for count, descriptor in enumerate(map(int, files), start=1):
                with suppress(OSError), _borrowed(descriptor) as connection:
                    if peer := _peer_on(connection, port):
                        found[peer] = descriptor
                if not count % _FILES_PER_TURN:
                    await asyncio.sleep(0)
            for count, peer in enumerate([*unwanted & found.keys(), *self._longest_idle(found)], start=1):
                if peer in unwanted or peer not in self._calls:
                    _shut_down(found[peer], port, peer)
                if not count % _FILES_PER_TURN:
                    await asyncio.sleep(0)

    def _longest_idle(self, found: dict[Peer, int]) -> list[Peer]:
        """One that is seen for the first time is spared, since its first call may be on the way."""
        now, known = time.monotonic(), self._idle_since
        self._idle_since = {peer: known.get(peer, now) for peer in found if peer not in self._calls}
        surplus = sorted(known.keys() & self._idle_since.keys(), key=known.__getitem__)[
            : max(0, len(found) - self.limit)
        ]
        for _ in surplus:
            self._warn_of_shedding()
        return surplus


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket | None]:
    """A duplicate, since gRPC's threads may close the original at any moment, and give its number to another."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        yield None
        return
    duplicate = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=duplicate)
    except OSError:
        os.close(duplicate)
        raise
    with connection:
        yield connection


def _peer_on(connection: socket.socket | None, port: int) -> Peer | None:
    if connection and connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getsockname()[1] == port:
        return _peer(*connection.getpeername()[:2])
    return None


def _shut_down(descriptor: int, port: int, peer: Peer) -> None:
    with suppress(OSError), _borrowed(descriptor) as connection:
        if connection and _peer_on(connection, port) == peer:
            connection.shutdown(socket.SHUT_RDWR)
