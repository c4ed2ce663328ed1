"""What the gRPC services share: reading metadata, writing to a stream, and ending with a status."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from google.protobuf.message import Message

from phalanx_router import errors
from phalanx_router.call import Call
from phalanx_router.tensors.call import TensorCall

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
    handler: Callable[..., Any], request: type[Message], kind: Callable[..., Any] = grpc.unary_unary_rpc_method_handler
) -> Any:
    """For the services of other servers, whose names cannot be declared in our .proto files without a clash."""
    return kind(handler, request.FromString, lambda reply: reply.SerializeToString())


@asynccontextmanager
async def errors_as_statuses(context: Context, statuses: Statuses = STATUS_OF_ERROR) -> AsyncIterator[None]:
    try:
        yield
    except errors.RequestError as error:
        status = errors.look_up(statuses, error, grpc.StatusCode.INTERNAL)
        is_passing = isinstance(error, errors.OverloadedError | errors.UnavailableError)
        await context.abort(status, str(error)[:_MAX_STATUS_CHARACTERS], _RETRY_AFTER if is_passing else ())


@asynccontextmanager
async def open_call(api: str, context: Context) -> AsyncIterator[Call]:
    async with errors_as_statuses(context):
        with stall_as_error(Call(api, headers_of(context))) as call:
            yield call


def tensor_call(api: str, context: Context) -> TensorCall:
    return TensorCall(api, headers_of(context), context.time_remaining())


@contextmanager
def stall_as_error(call: Call) -> Iterator[Call]:
    """gRPC sends no status for a handler that is cancelled, so a reader that came back would wait forever."""
    try:
        with call:
            yield call
    except asyncio.CancelledError:
        if call.has_stalled:
            raise errors.CallerLeftError("the stream was cancelled because its caller had stopped reading") from None
        raise


async def write(context: Context, reply: Message) -> None:
    try:
        await context.write(reply)
    except grpc.aio.InternalError as error:  # the caller left, and gRPC has yet to cancel this task
        raise asyncio.CancelledError from error


def headers_of(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
