"""Reading JSON request bodies within limits, and writing JSON responses and server-sent events."""

import asyncio
import codecs
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import filterfalse
from typing import Any, TypeVar

import pydantic
import pydantic_core
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from phalanx_router.api.common.intake import RECEIVE_SECONDS, REFUSAL, Intake
from phalanx_router.errors import (
    RETRY_AFTER_SECONDS,
    CallerLeftError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
    quoted,
)
from phalanx_router.lifecycle.registry import Registry

Json = dict[str, Any]
Body = TypeVar("Body", bound=pydantic.BaseModel)

_LARGE_BODY_BYTES = 1 << 16
# JSON is parsed in one call that holds the GIL, for a time that depends on these more than on its size.
_MAX_JSON_MARKS = {b"[{:": 1 << 19, b",": 1 << 22}


def registry_of(raw_request: Request) -> Registry:
    registry: Registry = raw_request.app.state.registry
    return registry


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"retry-after": str(RETRY_AFTER_SECONDS)} if status in (429, 503) else {}
    return Response(pydantic_core.to_json(value), status, {**retry, **(headers or {})}, "application/json")


def event(value: Any, name: str = "") -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    # In ASCII, since some clients also split lines at U+2028 and U+0085.
    return head + b"data: " + pydantic_core.to_json(value, ensure_ascii=True) + b"\n\n"


def takes(body: type[pydantic.BaseModel] | str) -> dict[str, Any]:
    """OpenAPI for a route that reads its own body, as all of them do so that bad bodies are counted and traced.

    Another protocol's body is given by its name.
    """
    schema = {"$ref": f"#/components/schemas/{body if isinstance(body, str) else body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def read_body(raw_request: Request, kind: type[Body]) -> Body:
    """Whatever the content type says, since `curl -d` calls JSON a form."""
    return await parse_bytes(kind, await read_bytes(raw_request))


async def parse_bytes(kind: type[Body], body: bytes) -> Body:
    """A large body's validators run in a thread, where the event loop can interrupt them."""
    return parse(kind, body) if len(body) < _LARGE_BODY_BYTES else await asyncio.to_thread(parse, kind, body)


async def read_bytes(raw_request: Request) -> bytes:
    limit: int = raw_request.app.state.payload_limit
    intake: Intake = raw_request.app.state.intake
    if int(raw_request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    body, deadline = bytearray(), asyncio.timeout(RECEIVE_SECONDS)
    try:
        with intake.arrival(deadline) as claim:
            async with deadline:
                async for chunk in raw_request.stream():
                    if len(body) + len(chunk) > limit:
                        raise too_large(limit)
                    body += chunk
                    intake.receiving.resize(claim, len(body))
                if refusal := raw_request.scope.get(REFUSAL):
                    raise OverloadedError(refusal)
                await intake.pacer.wait_to_parse(len(body))
        intake.check_unread()
        return bytes(body)
    except TimeoutError:
        raise InvalidRequestError("body", f"did not arrive within {RECEIVE_SECONDS:g} s") from None
    except ClientDisconnect as error:
        raise CallerLeftError from error
    finally:
        body.clear()  # an error's traceback keeps this frame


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


def telling_key(body: bytes, keys: Iterable[str]) -> str | None:
    """The first of the keys that the body sets. On a shared route, it tells whose body this is."""
    return next((key for key, value in parse(_body_with(*keys), body) if value is not None), None)


@cache
def _body_with(*keys: str) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = dict.fromkeys(keys, (Any, None))
    return pydantic.create_model("Keys", **fields)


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
