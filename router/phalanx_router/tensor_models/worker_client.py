"""The client of a tensor model's worker."""

import asyncio
from collections.abc import Collection, Sequence

import grpc

from phalanx.internal import tensor_worker_pb2 as pb
from phalanx.internal.tensor_worker_pb2_grpc import TensorWorkerStub
from phalanx.internal.tensors import Arrays, decode, encode
from phalanx_router.errors import GenerationError, InvalidRequestError
from phalanx_router.lifecycle.stream_client import StreamClient, WorkerLostError

_LOADING_SECONDS = 1800


class TensorWorkerClient(StreamClient[pb.Batch, pb.Result]):
    def __init__(self, step_timeout: float) -> None:
        super().__init__()
        self.compute_seconds = 0.0  # of the last batch
        self._step_timeout = step_timeout

    async def connect(self, address: str) -> pb.Description:
        """Waits until the worker has loaded its model."""
        stub = TensorWorkerStub(self._channel(address))
        try:
            async with asyncio.timeout(_LOADING_SECONDS):
                description: pb.Description = await stub.Describe(pb.DescribeRequest(), wait_for_ready=True)
        except TimeoutError:
            raise WorkerLostError(f"the model did not load within {_LOADING_SECONDS} s") from None
        except grpc.aio.AioRpcError as error:
            raise WorkerLostError(f"lost the worker: {error.details() or error.code().name}") from error
        self._open([stub.Run])
        return description

    async def run(self, inputs: Arrays, output_names: Collection[str]) -> Arrays:
        """One batch at a time. Raises a RequestError if the model does."""
        self.send(pb.Batch(inputs=encode(inputs), outputs=output_names))
        [result] = await self._receive(self._step_timeout)
        self.compute_seconds = result.seconds
        if result.is_out_of_memory:
            raise GenerationError(f"the model ran out of memory: {result.error}")
        if result.error:
            raise InvalidRequestError("inputs", f"made the model fail: {result.error}")
        return decode(result.outputs)

    def _name(self, ranks: Sequence[int]) -> str:
        return "the worker"
