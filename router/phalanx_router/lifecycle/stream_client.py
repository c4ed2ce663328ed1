"""The gRPC client of a worker group: one long-lived stream to each rank, and every command sent to all of them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from typing import Generic, TypeVar

import grpc

from phalanx.internal.awake import awake_timeout
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import channel_options
from phalanx.internal.tasks import cancel

Command = TypeVar("Command")
Result = TypeVar("Result")
Run = Callable[[AsyncIterator[Command]], AsyncIterable[Result]]  # a rank's bidirectional method


class WorkerLostError(FatalError):
    """A worker died or stopped answering."""


class StreamClient(ABC, Generic[Command, Result]):
    """Outlives the workers' processes: it is opened anew on each generation of them."""

    lost: asyncio.Future[WorkerLostError]  # done once any of the present streams has ended

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._open([])

    def is_open(self, rank: int) -> bool:
        return rank < len(self._readers) and not self._readers[rank].done()

    def send(self, command: Command) -> None:
        for queue in self._commands:
            queue.put_nowait(command)

    async def aclose(self) -> None:
        await cancel(self._readers)
        while self._channels:
            await self._channels.popitem()[1].close()

    @abstractmethod
    def _name(self, ranks: Sequence[int]) -> str:
        """For errors."""

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = grpc.aio.insecure_channel(address, channel_options(address))
        return self._channels[address]

    def _open(self, runs: Sequence[Run[Command, Result]]) -> None:
        """The last streams must have been closed. Each has a reader task, since cancelling a read cancels the call."""
        self.lost = asyncio.get_running_loop().create_future()
        self._commands: list[asyncio.Queue[Command | None]] = [asyncio.Queue() for _ in runs]
        self._results: list[asyncio.Queue[Result | None]] = [asyncio.Queue() for _ in runs]
        self._readers = [asyncio.create_task(self._read(run, rank)) for rank, run in enumerate(runs)]

    async def _receive(self, timeout_seconds: float) -> list[Result]:
        """Every rank's answer to the oldest command that has had none."""
        results: list[Result] = []
        try:
            async with awake_timeout(timeout_seconds):
                for answers in self._results:
                    if (result := await answers.get()) is None:
                        raise self.lost.result()
                    results.append(result)
        except TimeoutError:
            silent = [rank for rank in range(len(results), len(self._results)) if self._results[rank].empty()]
            problem = f"no answer from {self._name(silent)} within {timeout_seconds:g} s (--step-timeout)"
            raise WorkerLostError(problem) from None
        return results

    async def _read(self, run: Run[Command, Result], rank: int) -> None:
        cause = "it closed its stream"
        try:
            async for result in run(_until_none(self._commands[rank])):
                self._results[rank].put_nowait(result)
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
        except asyncio.CancelledError:  # also how gRPC reports that the worker has taken another router
            cause = "its stream was cancelled"
        self._commands[rank].put_nowait(None)  # gRPC leaves the writer waiting when a call fails
        if not self.lost.done():
            self.lost.set_result(WorkerLostError(f"lost {self._name([rank])}: {cause}"))
        for answers in self._results:
            answers.put_nowait(None)


async def _until_none(commands: asyncio.Queue[Command | None]) -> AsyncIterator[Command]:
    while (command := await commands.get()) is not None:
        yield command
