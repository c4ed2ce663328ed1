"""The shard's gRPC service."""

import hmac
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

import grpc
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.grammars import GrammarError
from phalanx.internal.protocol import SECRET_HEADER
from phalanx.internal.shard_pb2_grpc import ShardServicer
from phalanx_shard.loader.loading import LoadedShard

logger = logging.getLogger(__name__)
tracer = trace.get_tracer("phalanx.shard")


class ShardService(ShardServicer):
    """Listens from before the model is loaded, since loading needs the other ranks to have joined."""

    def __init__(self, num_shards: int, join_reply: pb.JoinReply) -> None:
        self.loaded: Future[LoadedShard] = Future()
        self.ended: Future[None] = Future()  # fails when this rank cannot go on
        self._num_shards = num_shards
        self._join_reply = join_reply
        self._stream: grpc.ServicerContext | None = None
        self._running = threading.Lock()
        self._is_open = False

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinReply:
        if request.num_shards != self._num_shards:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"rank 0 has --num-shard {self._num_shards}")
        return self._join_reply

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.ShardInfo:
        if (error := self.loaded.exception()) is not None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return self.loaded.result().info

    def PrepareGrammar(
        self, request: pb.PrepareGrammarRequest, context: grpc.ServicerContext
    ) -> pb.PrepareGrammarReply:
        # A restarted shard has no vocabulary yet, and waiting here could take every thread that Join needs.
        if not self._is_open:
            return pb.PrepareGrammarReply()
        try:
            self.loaded.result().runner.grammars.compiled(request.grammar)
        except GrammarError as error:
            return pb.PrepareGrammarReply(error=str(error))
        return pb.PrepareGrammarReply()

    def Run(self, commands: Iterator[pb.Command], context: grpc.ServicerContext) -> Iterator[pb.StepResult]:
        shard = self.loaded.result()
        previous, self._stream = self._stream, context
        if previous is not None:
            # Its router may have died after sending a step to some ranks only, which leaves them waiting.
            previous.cancel()
            shard.runner.group.abort()
        shard.claim_thread()
        for command in commands:
            with self._running:
                if self._stream is not context:
                    return
                result = self._execute(shard, command, context)
            yield result

    def _execute(self, shard: LoadedShard, command: pb.Command, context: grpc.ServicerContext) -> pb.StepResult:
        try:
            if command.HasField("open"):
                shard.runner.open(command.open)
                self._is_open = True
                return pb.StepResult(finite=True)
            return _run_step(shard, command.step)
        except Exception as error:
            cause = f"a step failed with {type(error).__name__}: {error}"
            if self._stream is context:
                # The peers may now be stuck in a collective, so the whole group has to go.
                logger.exception("a step failed")
                self.ended.set_exception(FatalError(cause))
            context.abort(grpc.StatusCode.INTERNAL, cause)


class SecretInterceptor(grpc.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], "grpc.RpcMethodHandler[Any, Any] | None"],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        given = str(dict(handler_call_details.invocation_metadata).get(SECRET_HEADER, ""))
        if hmac.compare_digest(given.encode(errors="replace"), self._secret):
            return continuation(handler_call_details)
        # Whatever the method, since gRPC would read a unary call's message first, and messages have no size limit.
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(_: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this shard answers only the server that started it")


def _run_step(shard: LoadedShard, step: pb.Step) -> pb.StepResult:
    if not step.traceparent:
        return shard.runner.step(step)
    parent = TraceContextTextMapPropagator().extract({"traceparent": step.traceparent})
    attributes = {"phalanx.shard.rank": shard.info.rank, "phalanx.batch.tokens": sum(step.token_counts)}
    with tracer.start_as_current_span("forward", parent, attributes=attributes):
        return shard.runner.step(step)
