"""What the HTTP dialects share: reading a JSON body, noticing that the caller has left, and answering."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, Generic, Self, TypeVar

import pydantic
import pydantic_core
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from phalanx_router.engine.request import GenerationRequest
from phalanx_router.errors import (
    RETRY_AFTER_SECONDS,
    CallerLeftError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    TooLargeError,
    UnavailableError,
    UnknownModelError,
    look_up,
    quoted,
)
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.tensor_models.request import TensorRequest

Body = TypeVar("Body", bound=pydantic.BaseModel)
_Request = TypeVar("_Request", bound=GenerationRequest | TensorRequest)

_BODY_SECONDS = 120
# JSON is parsed in one call that holds the GIL, for a time that depends on these more than on its size.
_MAX_JSON_MARKS = {b"[{:": 1 << 19, b",": 1 << 22}
_STATUS_OF_ERROR = {
    InvalidRequestError: 400,
    UnknownModelError: 404,
    TooLargeError: 413,
    OverloadedError: 429,
    UnavailableError: 503,
}
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


@dataclass(frozen=True)
class Dialect:
    name: str
    error_response: Callable[[RequestError], Response]  # its body is also the event that ends a failed stream
    error_event: Callable[[RequestError], Any] | None = None  # unless this gives another
    frame: Callable[[bytes], bytes] = lambda body: b"data: " + body + b"\n\n"  # of that event


def status_of(error: RequestError) -> int:
    """For the dialects that have no statuses of their own."""
    return look_up(_STATUS_OF_ERROR, error, 500)


def registry_of(raw_request: Request) -> Registry:
    registry: Registry = raw_request.app.state.registry
    return registry


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"retry-after": str(RETRY_AFTER_SECONDS)} if status in (429, 503) else {}
    return Response(pydantic_core.to_json(value), status, {**retry, **(headers or {})}, "application/json")


def plain_error(error: RequestError) -> Response:
    return json_response({"error": str(error)}, status_of(error))


def event(value: Any) -> bytes:
    # In ASCII, since some clients also split lines at U+2028 and U+0085.
    return b"data: " + pydantic_core.to_json(value, ensure_ascii=True) + b"\n\n"


def takes(body: type[pydantic.BaseModel]) -> dict[str, Any]:
    """OpenAPI for a route that reads its own body, as all of them do so that bad bodies are counted and traced."""
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def read_body(raw_request: Request, kind: type[Body]) -> Body:
    """Whatever the content type says, since `curl -d` calls JSON a form."""
    return parse(kind, await _read_bytes(raw_request))


async def _read_bytes(raw_request: Request) -> bytes:
    limit: int = raw_request.app.state.payload_limit
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in raw_request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large(limit)
    except TimeoutError:
        raise InvalidRequestError("body", f"did not arrive within {_BODY_SECONDS} s") from None
    except ClientDisconnect as error:
        raise CallerLeftError from error
    return bytes(body)


def too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"the request is larger than {limit} bytes (--payload-limit)")


def check_json_size(field: str, json: bytes) -> None:
    """Marks in strings count too, since tool arguments and schemas are JSON that is parsed later."""
    for marks, most in _MAX_JSON_MARKS.items():
        if len(json) > most and sum(map(json.count, marks)) > most:
            problem = f"has more than {most} of the characters `{marks.decode()}`; split it, or send tensors as bytes"
            raise InvalidRequestError(field, problem)


def parse(kind: type[Body], given: bytes | dict[str, Any]) -> Body:
    try:
        if isinstance(given, dict):
            return kind.model_validate(given)
        check_json_size("body", given)
        return kind.model_validate_json(given.removeprefix(codecs.BOM_UTF8))
    except pydantic.ValidationError as error:
        raise _first_problem(error) from None


def _first_problem(error: pydantic.ValidationError) -> InvalidRequestError:
    # A union reports a problem for each of its members. The one that got furthest is what the caller meant.
    problem = max(error.errors(include_url=False, include_input=False)[:20], key=lambda each: len(each["loc"]))
    parts = [quoted(str(part)) for part in problem["loc"]]
    if problem["type"] == "extra_forbidden":  # the last part is the caller's own word, whatever it looks like
        return InvalidRequestError(".".join([*filterfalse(_names_a_type, parts[:-1]), parts[-1]]), "is not supported")
    path = ".".join(filterfalse(_names_a_type, parts))
    return InvalidRequestError(path or "body", f"is invalid: {problem['msg'][:300]}")


def _names_a_type(part: str) -> bool:
    return part in ("str", "int", "bool") or "[" in part or part[:1].isupper()


class BaseExchange(Response, Generic[_Request]):
    """A response that runs a handler, so that one block holds the request from arrival to the last byte.

    A handler returns a whole response, or returns None after streaming. A request that is refused gets the same
    status either way, because a stream starts only once the request is queued.
    """

    request: _Request
    _open_request: Callable[[str, Mapping[str, str]], _Request]

    def __init__(
        self, raw_request: Request, dialect: Dialect, handler: Callable[[Self], Awaitable[Response | None]]
    ) -> None:
        super().__init__()
        self.registry = registry_of(raw_request)
        self._raw_request, self._dialect = raw_request, dialect
        self._handler: Callable[[Any], Awaitable[Response | None]] = handler
        self._watcher: asyncio.Task[None] | None = None
        self._is_streaming = False
        self._body: bytes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        response = None
        try:
            self.request = self._open_request(self._dialect.name, self._raw_request.headers)
            with self.request:
                response = await self._handler(self)
        except CallerLeftError:
            return
        except asyncio.CancelledError:
            if self.request.has_stalled:
                return
            raise
        except RequestError as error:
            response = self._dialect.error_response(error)
            if self._is_streaming and self._dialect.error_event:
                response = json_response(self._dialect.error_event(error))
        finally:
            if self._watcher is not None:
                self._watcher.cancel()
        if self._is_streaming:
            last = b"" if response is None else self._dialect.frame(bytes(response.body))
            await send({"type": "http.response.body", "body": last})
        elif response is not None:
            response.headers["x-request-id"] = self.request.id
            await response(scope, receive, send)

    async def read(self, kind: type[Body]) -> Body:
        """May be called again, to read the same body as another kind."""
        return parse(kind, await self.read_bytes())

    async def read_bytes(self) -> bytes:
        if self._body is None:
            self._body = await _read_bytes(self._raw_request)
            self._watcher = asyncio.create_task(self._watch_for_disconnect())
        return self._body

    async def start_stream(self, headers: Mapping[str, str] | None = None) -> None:
        self._is_streaming = True
        pairs = {**_STREAM_HEADERS, "x-request-id": self.request.id, **(headers or {})}.items()
        raw = [(name.encode(), value.encode()) for name, value in pairs]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, events: Iterable[bytes]) -> None:
        if body := b"".join(events):
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def keep_alive(self) -> None:
        await self.write([b": keep-alive\n\n"])

    async def _watch_for_disconnect(self) -> None:
        await self._raw_request.receive()  # the body has been read, so nothing else can come
        self.request.on_error(CallerLeftError())


class Exchange(BaseExchange[GenerationRequest]):
    _open_request = GenerationRequest


class TensorExchange(BaseExchange[TensorRequest]):
    _open_request = TensorRequest
