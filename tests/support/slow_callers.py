"""Callers on bad networks, which stop in the middle of a request or a reply. Client libraries cannot be made to."""

import asyncio
import json
import socket
import struct
from contextlib import suppress

GENERATE = "/phalanx.v1.TextGeneration/Generate"
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_FIRST_WINDOW, _FRAME_BYTES = 65535, 16384


async def connect(port, receive_buffer=None):
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.setblocking(False)
    await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", port))
    return await asyncio.open_connection(sock=connection)


def post(path, body, missing=0, headers=""):
    """An HTTP request, less the last bytes of its body."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: a\r\n{headers}content-length: {len(content) + missing}\r\n\r\n"
    return head.encode() + content


async def status_of(reader):
    """None if the server has closed the connection."""
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def closed(reader):
    with suppress(ConnectionError):
        while await reader.read(1 << 16):
            pass


class RawGrpcCall:
    """One call on its own HTTP/2 connection. It never widens its window, so it takes only 64 KiB of a reply."""

    def __init__(self, reader, writer, method):
        self._reader, self._writer = reader, writer
        self._windows = {0: _FIRST_WINDOW, 1: _FIRST_WINDOW}
        self._initial_window = _FIRST_WINDOW
        self.trailers = b""  # as sent: gRPC writes its message without compression
        self.is_over = self.is_closed = False
        self.sent_bytes = self.received_bytes = 0
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(SETTINGS, 0, 0)
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "a", "te": "trailers"}
        pairs = (headers | {"content-type": "application/grpc"}).items()
        block = b"".join(bytes([0, len(key), *key.encode(), len(value), *value.encode()]) for key, value in pairs)
        self._send(HEADERS, _END_HEADERS, 1, block)

    @classmethod
    async def open(cls, port, method=GENERATE):
        return cls(*await connect(port), method)

    async def upload(self, message, missing=0):
        rest = memoryview(struct.pack(">BI", 0, len(message) + missing) + message)
        while rest and not self.is_over:
            if (size := min(len(rest), _FRAME_BYTES, *self._windows.values())) <= 0:
                await self._take_frame()
                continue
            self._send(DATA, _END_STREAM if size == len(rest) and not missing else 0, 1, rest[:size])
            self._windows = {stream: window - size for stream, window in self._windows.items()}
            rest, self.sent_bytes = rest[size:], self.sent_bytes + size

    async def ping(self):
        """Whether it was answered."""
        self._send(PING, 0, 0, bytes(8))
        while not self.is_over:
            if await self._take_frame() == (PING, _ACK):
                return True
        return False

    async def ending(self):
        while not self.is_over:
            await self._take_frame()
        return self.trailers

    def close(self):
        self._writer.transport.abort()

    def _send(self, kind, flags, stream, payload=b""):
        if not self._writer.is_closing():
            self._writer.write(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload)

    async def _take_frame(self):
        try:
            head = await self._reader.readexactly(9)
            payload = await self._reader.readexactly(int.from_bytes(head[:3]))
        except (ConnectionError, asyncio.IncompleteReadError):
            self.is_over = self.is_closed = True
            return None
        kind, flags, stream = struct.unpack(">BBI", head[3:])
        if kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind in (SETTINGS, PING) and not flags & _ACK:
            self._send(kind, _ACK, 0, payload if kind == PING else b"")
            if kind == SETTINGS and (window := dict(struct.iter_unpack(">HI", payload)).get(4)) is not None:
                self._windows[1] += window - self._initial_window
                self._initial_window = window
        elif kind == DATA:
            self.received_bytes += len(payload)
        elif kind in (RESET, GOAWAY) or (kind == HEADERS and flags & _END_STREAM):
            self.is_over, self.trailers = True, payload
        return kind, flags
