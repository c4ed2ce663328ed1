"""The router's end of one worker process."""

import asyncio
from collections.abc import AsyncIterator, Collection

import grpc

from phalanx.internal import tensor_worker_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import CHANNEL_OPTIONS, socket_address
from phalanx.internal.tensor_worker_pb2_grpc import TensorWorkerStub
from phalanx.internal.tensors import Arrays, decode, encode
from phalanx_router.errors import GenerationError, InvalidRequestError
from phalanx_router.tensor_models.hosting import Death, Process

# The stream breaks a moment before the launcher can say why.
_DYING_SECONDS = 0.5
_LOADING_SECONDS = 1800


class WorkerLostError(FatalError):
    """It died or stopped answering."""

    def __init__(self, cause: str, is_reported: bool = False) -> None:
        super().__init__(cause)
        self.is_reported = is_reported


class TensorWorkerClient:
    description: pb.Description

    def __init__(self, process: Process, step_timeout: float) -> None:
        self.lost: asyncio.Future[WorkerLostError] = asyncio.get_running_loop().create_future()
        self.compute_seconds = 0.0  # of the last batch
        self._process, self._step_timeout = process, step_timeout
        self._channel = grpc.aio.insecure_channel(socket_address(process.socket_path), CHANNEL_OPTIONS)
        self._batches: asyncio.Queue[pb.Batch | None] = asyncio.Queue()
        self._replies: asyncio.Queue[pb.Description | pb.Result | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())  # a task of its own, since cancelling a read cancels the call
        process.death.add_done_callback(self._note_death)

    async def wait_until_loaded(self) -> None:
        description = await self._reply(_LOADING_SECONDS, "the model did not load within {:g} s")
        assert isinstance(description, pb.Description)
        self.description = description

    async def run(self, inputs: Arrays, output_names: Collection[str]) -> Arrays:
        """One batch at a time. Raises a RequestError if the model does."""
        self._batches.put_nowait(pb.Batch(inputs=encode(inputs), outputs=output_names))
        result = await self._reply(self._step_timeout, "the worker gave no answer within {:g} s (--step-timeout)")
        assert isinstance(result, pb.Result)
        self.compute_seconds = result.seconds
        if result.is_out_of_memory:
            raise GenerationError(f"the model ran out of memory: {result.error}")
        if result.error:
            raise InvalidRequestError("inputs", f"made the model fail: {result.error}")
        return decode(result.outputs)

    async def aclose(self) -> None:
        self._process.kill()
        self._reader.cancel()
        await self._channel.close()

    async def _reply(self, timeout_seconds: float, complaint: str) -> pb.Description | pb.Result:
        try:
            async with asyncio.timeout(timeout_seconds):
                reply = await self._replies.get()
        except TimeoutError:
            raise WorkerLostError(complaint.format(timeout_seconds)) from None
        if reply is None:
            raise self.lost.result()
        return reply

    async def _write(self) -> AsyncIterator[pb.Batch]:
        while (batch := await self._batches.get()) is not None:
            yield batch

    async def _read(self) -> None:
        stub, cause = TensorWorkerStub(self._channel), "it closed its stream"
        try:
            self._replies.put_nowait(await stub.Describe(pb.DescribeRequest(), wait_for_ready=True))
            async for result in stub.Run(self._write()):
                self._replies.put_nowait(result)
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
        finally:
            self._batches.put_nowait(None)  # gRPC leaves the writer waiting when a call fails
        await asyncio.wait([self._process.death], timeout=_DYING_SECONDS)
        self._lose(WorkerLostError(f"lost the worker: {cause}"))

    def _note_death(self, death: asyncio.Future[Death]) -> None:
        self._lose(WorkerLostError(*death.result()))

    def _lose(self, error: WorkerLostError) -> None:
        if not self.lost.done():
            self.lost.set_result(error)
            self._replies.put_nowait(None)
