"""One HTTP connection: uvicorn's, with bounds on what its caller can make the server do at once and hold.

uvicorn has no settings for these, so this extends its parser's callbacks. A test watches each.
"""

import asyncio
import sys
from typing import Any, cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from phalanx_router.api.common.byte_budget import ByteClaim
from phalanx_router.api.common.intake import REFUSAL, REPLY_SOURCE_BYTES, Intake
from phalanx_router.serving.http_connections import HttpConnections, Phase, Slot
from phalanx_router.serving.protocols import PROTOCOLS

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 16
_PIECE_BYTES = 256 << 10
_PROBES = tuple(f"GET {path} ".encode() for path in PROTOCOLS.open_paths)


class BoundedHttpProtocol(HttpToolsProtocol):
    def __init__(self, server: uvicorn.Server, connections: HttpConnections, intake: Intake, slot: Slot) -> None:
        super().__init__(server.config, server.server_state, {})
        self._all, self._intake, self._slot = connections, intake, slot
        self._app, self.app = self.app, self._run
        self._queued: bytes | None = None
        self._head_bytes = 0  # received since the parser last gave anything out
        self._is_in_body = self._closes_after_body = False
        self._num_unanswered = 0
        self._answered_scope: Any = {}
        self._unread: ByteClaim | None = None
        self._divided_bytes = 0  # of the body that is being written in pieces
        self._upgrade_offset: int | None = None  # where the parser stopped in its data

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._slot.abort, self._slot.count_unread = transport.abort, transport.get_write_buffer_size

    def connection_lost(self, exc: Exception | None) -> None:
        self._slot.release()
        self._release_unread()
        self._queued, self.app = None, self._app
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, its timer would keep all this for minutes

    def data_received(self, data: bytes) -> None:
        if self._queued is not None:
            self._queued += data
            self.flow.pause_reading()
        elif self._slot.phase is not Phase.IDLE or self._is_in_body or data.startswith(_PROBES):
            self._parse(data)
        else:
            self._queued = data
            if not self._intake.pacer.has_room:
                self._slot.enter(Phase.QUEUED)
            self._intake.pacer.start(self._parse_queued)

    def on_headers_complete(self) -> None:
        self._head_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._head_bytes > MAX_HEAD_BYTES or len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too much to hold")  # uvicorn answers 400, and closes the connection
        if self._should_upgrade():
            return
        super().on_headers_complete()
        self._head_bytes, self._is_in_body = 0, True
        self._num_unanswered += 1
        self._update_phase()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._should_upgrade():
            return
        super().on_message_complete()
        self._head_bytes, self._is_in_body = 0, False
        self._update_phase()
        cast(dict[str, Any], self.scope)[REFUSAL] = self._all.refusal
        if self._closes_after_body:
            self.transport.close()

    def on_response_complete(self) -> None:
        self._num_unanswered -= 1
        self._answered_scope = {}
        if not self._num_unanswered:
            self.cycle.body = type(self.cycle.body)()  # what a refused request had sent
        self._update_phase()
        super().on_response_complete()

    def _should_upgrade(self) -> bool:
        """Java's client offers HTTP/2 with each request. The parser then takes the body for another protocol's."""
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """uvicorn calls this for whatever `_should_upgrade`, while it handles the parser's exception."""
        [self._upgrade_offset] = cast(Exception, sys.exception()).args

    def send_400_response(self, msg: str) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            msg = f"The request's line and headers are larger than {MAX_HEAD_BYTES} bytes."
        elif len(self.pipeline) >= MAX_PIPELINED:
            msg = f"More than {MAX_PIPELINED} requests are pipelined."
        super().send_400_response(msg)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_phase()
        self._unread = self._unread or ByteClaim(lambda: self.loop.call_soon(self._slot.close))
        size = self.transport.get_write_buffer_size() + self._answered_scope.get(REPLY_SOURCE_BYTES, 0)
        self._intake.unread.resize(self._unread, size + self._divided_bytes)

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self._divided_bytes:
            self._release_unread()
        self._update_phase()

    async def _run(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_and_linger(message: Any) -> None:
            """Closing on a caller that is still sending resets the connection, and it never reads its refusal."""
            if len(message.get("body", b"")) > _PIECE_BYTES:
                message = await self._send_all_but_the_end(message, send)
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and self._is_in_body and self.cycle.scope is scope and not self.cycle.keep_alive:
                self.cycle.keep_alive = self._closes_after_body = True
            await send(message)

        self._answered_scope = scope
        await self._app(scope, receive, send_and_linger)

    async def _send_all_but_the_end(self, message: Any, send: Any) -> Any:
        """A TLS transport takes one write of any size without pausing, so its bytes would never count as unread."""
        body = message["body"]
        *starts, last = range(0, len(body), _PIECE_BYTES)
        self._divided_bytes = len(body)
        try:
            for start in starts:
                await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
        finally:
            self._divided_bytes = 0
            if not self.flow.write_paused:
                self._release_unread()
        return {**message, "body": body[last:]}

    def _parse_queued(self) -> None:
        data, self._queued = self._queued, None
        if data is not None and not self.transport.is_closing():
            self.flow.resume_reading()
            self._parse(data)
            self._update_phase()

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if (offset := self._upgrade_offset) is not None:
            self._upgrade_offset, self._head_bytes = None, 0
            head, self.parser = self._head_without_upgrade(), httptools.HttpRequestParser(self)
            self._parse(head + data[offset:])
        elif self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("")

    def _head_without_upgrade(self) -> bytes:
        line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join(
            [line, *(b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"), b"", b""]
        )

    def _update_phase(self) -> None:
        if self.flow.write_paused:
            phase = Phase.UNREAD
        elif not self._num_unanswered:
            phase = Phase.IDLE
        else:
            phase = Phase.RECEIVING if self._is_in_body else Phase.ANSWERING
        if phase is not self._slot.phase:
            self._slot.enter(phase)

    def _release_unread(self) -> None:
        if self._unread is not None:
            self._intake.unread.release(self._unread)
            self._unread = None
