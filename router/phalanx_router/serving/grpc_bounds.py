"""Holds every gRPC call to the bounds on bytes that are arriving, on unread replies and on open streams."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from phalanx_router import errors
from phalanx_router.api.common.byte_budget import ByteClaim
from phalanx_router.api.common.grpc import Context, abort
from phalanx_router.api.common.intake import RECEIVE_SECONDS, Intake
from phalanx_router.options import RouterOptions
from phalanx_router.serving.grpc_connections import GrpcConnections, peer_of
from phalanx_router.serving.protocols import PROTOCOLS

# Of one method. Each may hold a message that never ends, which looks like one that has not begun.
MAX_REQUEST_STREAMS = 256
# gRPC does not tell a message's size before it is whole. One that takes longer than this counts as the largest.
_PROMPT_SECONDS = 0.1
_PROMPT_TICKS = 4
_LEAST_REPLY_BYTES = 16 << 10  # about what a call holds beside its reply


class GrpcBoundsInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, options: RouterOptions, intake: Intake, connections: GrpcConnections) -> None:
        self._intake, self._connections, self._payload_limit = intake, connections, options.payload_limit
        self._max_reply_streams = options.max_connections + options.max_requests_per_stream
        self._open: Counter[str] = Counter()  # by method

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        """gRPC would receive a single request whole before its handler runs, so here it is read as a stream."""
        if (handler := await continuation(details)) is None:
            return None
        name, replies = details.method, _Replies(self._intake, handler.response_serializer)
        behaviour = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        deserialize = handler.request_deserializer or (lambda content: content)

        async def deserialized(contents: AsyncIterator[bytes]) -> AsyncIterator[Any]:
            async for content in contents:
                yield deserialize(content)

        async def handle(contents: AsyncIterator[bytes], context: Context) -> Any:
            self._follow(name, context, replies)
            try:
                self._check_streams(name, handler)
                given = deserialized(contents) if handler.request_streaming else await self._receive(context)
                if name not in PROTOCOLS.open_methods:
                    self._intake.check_unread()
            except errors.RequestError as error:
                await abort(context, name, error)
            result = behaviour(given if handler.request_streaming else deserialize(given), replies)
            if not inspect.isasyncgen(result):
                return await result
            async for reply in result:
                await replies.write(reply)
            return None

        kinds = (grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler)
        return kinds[handler.response_streaming](handle, None, replies.serialize)

    def _follow(self, name: str, context: Context, replies: "_Replies") -> None:
        """The call's task ends once its last byte has been sent, which may be long after its handler has returned."""
        peer, task = peer_of(context.peer()), asyncio.current_task()
        replies.context, replies.claim = context, ByteClaim(lambda: self._connections.close_soon(peer))
        self._connections.begin_call(peer)
        self._open[name] += 1

        def end(_: object) -> None:
            self._open[name] -= 1
            self._connections.end_call(peer)
            self._intake.unread.release(replies.claim)

        assert task is not None
        task.add_done_callback(end)

    def _check_streams(self, name: str, handler: Any) -> None:
        most = MAX_REQUEST_STREAMS if handler.request_streaming else self._max_reply_streams
        if (handler.request_streaming or handler.response_streaming) and self._open[name] > most:
            raise errors.OverloadedError(f"the server is at its limit of {most} open streams of this method")

    async def _receive(self, context: Context) -> bytes:
        deadline = asyncio.timeout(RECEIVE_SECONDS)
        try:
            with self._intake.arrival(deadline) as claim:
                counting = _Countdown(lambda: self._intake.receiving.resize(claim, self._payload_limit))
                async with deadline:
                    try:
                        content = await context.read()
                    finally:
                        counting.cancel()
        except TimeoutError:
            raise errors.InvalidRequestError("request", f"did not arrive within {RECEIVE_SECONDS:g} s") from None
        if not isinstance(content, bytes):
            raise errors.InvalidRequestError("request", "is missing")
        return content


class _Countdown:
    """A timer in several ticks, so that one stall of the event loop does not make every message look slow."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._tick(_PROMPT_TICKS)

    def cancel(self) -> None:
        self._timer.cancel()

    def _tick(self, left: int) -> None:
        if left:
            self._timer = asyncio.get_running_loop().call_later(_PROMPT_SECONDS / _PROMPT_TICKS, self._tick, left - 1)
        else:
            self._on_end()


class _Replies:
    """A call's context, which counts each reply as unread from its serializing until gRPC has sent it."""

    context: Context
    claim: ByteClaim

    def __init__(self, intake: Intake, serialize: Callable[[Any], bytes] | None) -> None:
        self._unread, self._serialize = intake.unread, serialize

    def serialize(self, reply: Any) -> bytes:
        content: bytes = self._serialize(reply) if self._serialize else reply
        self._unread.resize(self.claim, max(len(content), _LEAST_REPLY_BYTES))
        return content

    async def write(self, reply: Any) -> None:
        await self.context.write(reply)
        self._unread.release(self.claim)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.context, name)
