"""Writes JSON that may be very large in pieces, so that it is never whole in memory and never holds the event loop."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from phalanx_router.api.common.intake import REPLY_SOURCE_BYTES
from phalanx_router.engine.stream_throttle import StreamThrottle

_ROWS_AT_ONCE = 16
_SLICE_SECONDS = 0.002
_WHOLE_BYTES = 1 << 20  # a reply up to this size has a Content-Length


@dataclass(frozen=True)
class LongList:
    """A JSON list whose items are made as they are written. They are plain JSON, unless `is_nested`."""

    items: Callable[[], Iterable[Any]]
    is_nested: bool = False


def json_pieces(value: Any, ensure_ascii: bool = False) -> Iterator[bytes]:
    if isinstance(value, LongList) and not value.is_nested:
        items, opening = iter(value.items()), b"["
        while rows := list(islice(items, _ROWS_AT_ONCE)):
            yield opening + to_json(rows, ensure_ascii=ensure_ascii)[1:-1]
            opening = b","
        yield b"[]" if opening == b"[" else b"]"
    elif isinstance(value, LongList | list | dict) and _has_long_list(value):
        yield b"{" if isinstance(value, dict) else b"["
        for index, item in enumerate(value if isinstance(value, list) else value.items()):
            yield b"," if index else b""
            if isinstance(value, dict):
                yield to_json(item[0], ensure_ascii=ensure_ascii) + b":"
            yield from json_pieces(item[1] if isinstance(value, dict) else item, ensure_ascii)
        yield b"}" if isinstance(value, dict) else b"]"
    else:
        yield to_json(value, ensure_ascii=ensure_ascii)


def _has_long_list(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, LongList) or any(map(_has_long_list, inner))


def event_pieces(value: Any, name: str = "") -> Iterator[bytes]:
    """As `http.event`."""
    yield f"event: {name}\ndata: ".encode() if name else b"data: "
    yield from json_pieces(value, ensure_ascii=True)
    yield b"\n\n"


async def in_slices(pieces: Iterable[bytes], throttle: StreamThrottle) -> AsyncIterator[bytes]:
    """Joins what takes a moment to make, and then lets the engine and other streams go first."""
    made, deadline = [], time.perf_counter() + _SLICE_SECONDS
    for piece in pieces:
        made.append(piece)
        if time.perf_counter() > deadline:
            yield b"".join(made)
            await throttle.next_turn()
            made, deadline = [], time.perf_counter() + _SLICE_SECONDS
    yield b"".join(made)


class _ChunkedResponse(StreamingResponse):
    kept_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[REPLY_SOURCE_BYTES] = scope.get(REPLY_SOURCE_BYTES, 0) + self.kept_bytes
        await super().__call__(scope, receive, send)


async def large_json_response(
    value: Any, throttle: StreamThrottle, headers: Mapping[str, str] | None = None, kept_bytes: int = 0
) -> Response:
    """`kept_bytes` are those that the value holds until it is written, unless an Exchange counts them."""
    slices, start = in_slices(json_pieces(value), throttle), bytearray()

    async def whole() -> AsyncIterator[bytes]:
        yield bytes(start)
        async for each in slices:
            yield each

    async for each in slices:
        start += each
        if len(start) > _WHOLE_BYTES:
            response = _ChunkedResponse(whole(), 200, headers, "application/json")
            response.kept_bytes = kept_bytes + len(start)
            return response
    return Response(bytes(start), 200, headers, "application/json")
