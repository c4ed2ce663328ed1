"""Reframes a stream of server-sent events as JSON lines, or as AWS's event stream."""

import struct
from collections.abc import Callable
from zlib import crc32

from fastapi import Response
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

_PART_HEADERS = {":message-type": "event", ":event-type": "PayloadPart", ":content-type": "application/octet-stream"}
_STRING_TYPE = 7
_PACKED_PART_HEADERS = b"".join(
    struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING_TYPE, len(value)) + value.encode()
    for name, value in _PART_HEADERS.items()
)


class _Reframed(Response):
    """`relabel` edits a successful response's headers, and says whether its chunks are to go through `reframe`."""

    def __init__(
        self, response: Response, relabel: Callable[[MutableHeaders], bool], reframe: Callable[[bytes], bytes]
    ) -> None:
        super().__init__()
        self._response, self._relabel, self._reframe = response, relabel, reframe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        applies = False

        async def send_reframed(message: Message) -> None:
            nonlocal applies
            if message["type"] == "http.response.start":
                applies = message["status"] == 200 and self._relabel(MutableHeaders(scope=message))
            elif applies and message["body"]:
                message["body"] = self._reframe(message["body"])
            await send(message)

        await self._response(scope, receive, send_reframed)


def as_json_lines(response: Response) -> Response:
    def relabel(headers: MutableHeaders) -> bool:
        if is_stream := headers["content-type"] == "text/event-stream":
            headers["content-type"] = "application/jsonlines"
        return is_stream

    return _Reframed(response, relabel, _lines)


def as_payload_parts(response: Response) -> Response:
    """What SageMaker's front end does for InvokeEndpointWithResponseStream."""

    def relabel(headers: MutableHeaders) -> bool:
        headers["x-amzn-sagemaker-content-type"] = headers["content-type"]
        headers["content-type"] = "application/vnd.amazon.eventstream"
        del headers["content-length"]
        return True

    return _Reframed(response, relabel, _payload_part)


def _lines(events: bytes) -> bytes:
    if events.startswith(b":"):
        return b" "  # a keep-alive: JSON allows this before the next line, where an empty line would not parse
    payloads = (event.removeprefix(b"data: ") for event in events.split(b"\n\n"))
    return b"".join(payload + b"\n" for payload in payloads if payload not in (b"", b"[DONE]"))


def _payload_part(payload: bytes) -> bytes:
    content = _PACKED_PART_HEADERS + payload
    lengths = struct.pack(">II", len(content) + 16, len(_PACKED_PART_HEADERS))  # 16: these and the two checksums
    return _with_checksum(_with_checksum(lengths) + content)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", crc32(data))
