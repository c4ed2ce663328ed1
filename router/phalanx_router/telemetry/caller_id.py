"""The `x-request-id` that a caller or its proxy sends. It is only a label: two requests may bring the same one."""

import string
from collections.abc import Mapping
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER = "x-request-id"
MAX_CHARACTERS = 256


def as_ascii(text: str) -> str:
    """Percent-encodes all but printable ASCII, so that the text can neither end a header nor steer a terminal."""
    encoding = "latin-1" if max(text[:MAX_CHARACTERS], default="") < "\u0100" else "utf-8"  # a header's own bytes
    return quote(text[:MAX_CHARACTERS], string.punctuation + " ", encoding, "replace")[:MAX_CHARACTERS].strip()


def caller_id(headers: Mapping[str, str]) -> str:
    return as_ascii(given) if (given := headers.get(HEADER)) else ""


def caller_id_field(headers: Mapping[str, str]) -> dict[str, str]:
    return {"caller_request_id": given} if (given := caller_id(headers)) else {}


class CallerIdMiddleware:
    """Every response to a caller who sent an id carries that id, in place of the server's own."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[HEADER] = given
            await send(message)

        given = caller_id(Headers(scope=scope))
        await self._app(scope, receive, send_with_id if given else send)
