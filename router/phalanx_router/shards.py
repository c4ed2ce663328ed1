"""The client that fans each command out to every shard of a group."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

import grpc

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import CHANNEL_OPTIONS, PROTOCOL_VERSION, socket_address
from phalanx.internal.shard_pb2_grpc import ShardStub
from phalanx_router import metrics
from phalanx_router.errors import UnavailableError


class ShardGroup:
    """Each stream has its own reader and writer, because cancelling a gRPC read would cancel the whole call."""

    def __init__(self, channels: list[grpc.aio.Channel], infos: list[pb.ShardInfo]) -> None:
        self.info = infos[0]
        self.size = len(infos)
        self.num_blocks = min(info.num_blocks for info in infos)
        self.lost: asyncio.Future[FatalError] = asyncio.get_running_loop().create_future()
        self._channels = channels
        self._commands: list[asyncio.Queue[pb.Command]] = [asyncio.Queue() for _ in channels]
        self._results: list[asyncio.Queue[pb.StepResult | None]] = [asyncio.Queue() for _ in channels]
        self._readers = [asyncio.create_task(self._read(rank)) for rank in range(self.size)]

    @staticmethod
    async def connect(master_path: Path) -> "ShardGroup":
        """Wait for the shards, however long they take to load."""
        channels = [grpc.aio.insecure_channel(socket_address(master_path), CHANNEL_OPTIONS)]
        master = await _describe(channels[0], rank=0)
        channels += [grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) for address in master.peer_addresses[1:]]
        infos = [await _describe(channel, rank) for rank, channel in enumerate(channels)]
        for info in infos:
            for name in ("model_path", "dtype", "compute_dtype", "kv_cache_dtype", "device", "kernels"):
                if (theirs := getattr(info, name)) != (expected := getattr(master, name)):
                    raise FatalError(f"shard {info.rank} has {name} {theirs}, but shard 0 has {expected}")
        return ShardGroup(channels, infos)

    async def run(self, command: pb.Command, timeout_seconds: float) -> pb.StepResult:
        self.send(command)
        return await self.receive(command.step.id, timeout_seconds)

    def send(self, command: pb.Command) -> None:
        for queue in self._commands:
            queue.put_nowait(command)

    async def receive(self, step_id: int, timeout_seconds: float) -> pb.StepResult:
        """Rank 0's result for the oldest unanswered step, which counts as finite only if every rank's is."""
        results: list[pb.StepResult] = []
        try:
            async with asyncio.timeout(timeout_seconds):
                for answers in self._results:
                    if (result := await answers.get()) is None:
                        raise self.lost.result()
                    results.append(result)
        except TimeoutError:
            silent = [str(rank) for rank in range(len(results), self.size) if self._results[rank].empty()]
            problem = f"no answer from shard {', '.join(silent)} within {timeout_seconds:g} s (--step-timeout)"
            raise FatalError(problem) from None
        if any(result.step_id != step_id for result in results):
            raise FatalError("the shards answered different steps")
        results[0].finite = all(result.finite for result in results)
        return results[0]

    async def prepare_grammar(self, grammar: str) -> str:
        """Returns what is wrong with it, if anything."""
        try:
            reply = await ShardStub(self._channels[0]).PrepareGrammar(pb.PrepareGrammarRequest(grammar=grammar))
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"lost shard 0: {error.details()}") from error
        return str(reply.error)

    async def aclose(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for channel in self._channels:
            await channel.close()

    async def _write(self, rank: int) -> AsyncIterator[pb.Command]:
        while True:
            yield await self._commands[rank].get()

    async def _read(self, rank: int) -> None:
        cause = "it closed its stream"
        metrics.SHARD_UP.labels(rank).set(1)
        try:
            async for result in ShardStub(self._channels[rank]).Run(self._write(rank)):
                self._results[rank].put_nowait(result)
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
        except asyncio.CancelledError:  # also how gRPC reports that the shard has taken another router
            cause = "its stream was cancelled"
        metrics.SHARD_UP.labels(rank).set(0)
        if not self.lost.done():
            self.lost.set_result(FatalError(f"lost shard {rank}: {cause}"))
        for answers in self._results:
            answers.put_nowait(None)


async def _describe(channel: grpc.aio.Channel, rank: int) -> pb.ShardInfo:
    try:
        info: pb.ShardInfo = await ShardStub(channel).Describe(pb.DescribeRequest(), wait_for_ready=True)
    except grpc.aio.AioRpcError as error:
        raise FatalError(f"shard {rank} did not start: {error.details()}") from error
    if info.protocol_version != PROTOCOL_VERSION:
        raise FatalError(f"shard {rank} speaks protocol {info.protocol_version}, and this router {PROTOCOL_VERSION}")
    if info.rank != rank:
        raise FatalError(f"expected shard {rank} but found shard {info.rank}; check --master-shard-uds-path")
    return info
