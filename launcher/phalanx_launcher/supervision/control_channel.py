"""A child's standard input, which is a socket to the launcher that carries lines of JSON.

Down come the child's settings, and up goes its cause of death; a dump of its stacks goes up as plain text. When the
socket closes, because the launcher wants that or has been killed, the child leaves.
"""

import faulthandler
import json
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

DUMP_SIGNAL = signal.SIGUSR1

Inbox = SimpleQueue[dict[str, Any]]  # messages from the launcher that have yet to be acted on


def encode(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class ControlChannel:
    def __init__(self) -> None:
        self._socket = socket.socket(fileno=sys.stdin.fileno())
        self.messages = self._read()
        faulthandler.register(DUMP_SIGNAL, self._socket.fileno())

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # the launcher is gone, and this process about to follow
            self._socket.sendall(encode(message))

    def _read(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError):
            yield from map(json.loads, self._socket.makefile("rb"))
