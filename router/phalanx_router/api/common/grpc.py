"""gRPC method handlers: parsing messages, writing to a stream, and mapping errors to status codes."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from phalanx_router import errors
from phalanx_router.api.common.grpc_parsing import parse
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.telemetry.refusals import OTHER_REFUSALS
from phalanx_router.tensor_models.request import TensorRequest

Context = grpc.aio.ServicerContext[Any, Any]
Methods = dict[str, Any]  # gRPC's method handlers, by name
Statuses = dict[type[errors.RequestError], grpc.StatusCode]

STATUS_OF_ERROR: Statuses = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.CallerLeftError: grpc.StatusCode.CANCELLED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_RETRY_AFTER = (
    ("retry-after", str(errors.RETRY_AFTER_SECONDS)),
    ("grpc-retry-pushback-ms", str(1000 * errors.RETRY_AFTER_SECONDS)),  # which gRPC's own retries obey
)
# A status travels in a header, and clients refuse headers over 8 KiB.
_MAX_STATUS_CHARACTERS = 600


def method(
    handler: Callable[..., Any],
    message_type: type[Message],
    kind: Callable[..., Any] = grpc.unary_unary_rpc_method_handler,
    statuses: Statuses = STATUS_OF_ERROR,
) -> Any:
    """Parses requests, and ends a call with its error's status. A generated stub could not refuse a message."""

    async def handle(content: Any, context: Context) -> Any:
        try:
            if kind is grpc.stream_stream_rpc_method_handler:
                return await handler((await parse(message_type, each) async for each in content), context)
            return await handler(await parse(message_type, content), context)
        except errors.RequestError as error:
            await abort(context, message_type.DESCRIPTOR.full_name, error, statuses)

    return kind(handle, None, lambda reply: reply if isinstance(reply, bytes) else reply.SerializeToString())


async def abort(
    context: Context, route: str, error: errors.RequestError, statuses: Statuses = STATUS_OF_ERROR
) -> NoReturn:
    """`route` is for the log: the method, or the type of its request."""
    if not error.is_logged:
        OTHER_REFUSALS.write(headers_of(context), route, error)
    status = errors.look_up(statuses, error, grpc.StatusCode.INTERNAL)
    is_passing = isinstance(error, errors.OverloadedError | errors.UnavailableError)
    await context.abort(status, str(error)[:_MAX_STATUS_CHARACTERS], _RETRY_AFTER if is_passing else ())


@contextmanager
def generation_request(api: str, context: Context) -> Iterator[GenerationRequest]:
    """gRPC sends no status for a handler that is cancelled, so a reader that came back would wait forever."""
    request = GenerationRequest(api, headers_of(context))
    try:
        with request:
            yield request
    except asyncio.CancelledError:
        if request.has_stalled:
            raise errors.CallerLeftError("the stream was cancelled because its caller had stopped reading") from None
        raise


def tensor_request(api: str, context: Context) -> TensorRequest:
    return TensorRequest(api, headers_of(context), context.time_remaining())


async def write(context: Context, reply: Message | bytes) -> None:
    try:
        await context.write(reply)
    except grpc.aio.InternalError as error:  # the caller left, and gRPC has yet to cancel this task
        raise asyncio.CancelledError from error


def headers_of(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
