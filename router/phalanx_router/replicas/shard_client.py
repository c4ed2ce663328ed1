"""The client that fans each command out to every shard of a group."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

import grpc

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import PROTOCOL_VERSION, channel_options, credentials
from phalanx.internal.shard_pb2_grpc import ShardStub
from phalanx_router.telemetry import metrics

_RETRY_SECONDS = 0.05
_PREPARE_GRAMMAR_SECONDS = 30
# A step is late once it has taken this much longer than the recent longest, since a CPU's can take many seconds.
_LATE_SECONDS = 2
_DECAY_PER_STEP = 0.99
_SAME_ON_ALL_RANKS = ("model_path", "dtype", "compute_dtype", "kv_cache_dtype", "device", "kernels", "adapters")


class ShardLostError(FatalError):
    """A shard died or stopped answering."""


class _Streams:
    """One connection to every rank. Each has a reader and a writer, since cancelling a gRPC read cancels the call."""

    def __init__(self, stubs: list[ShardStub], replica: int, secret: str) -> None:
        self._replica, self._credentials = replica, credentials(secret)
        self.lost: asyncio.Future[ShardLostError] = asyncio.get_running_loop().create_future()
        self.commands: list[asyncio.Queue[pb.Command | None]] = [asyncio.Queue() for _ in stubs]
        self.results: list[asyncio.Queue[pb.StepResult | None]] = [asyncio.Queue() for _ in stubs]
        self._readers = [asyncio.create_task(self._read(stub, rank)) for rank, stub in enumerate(stubs)]

    async def aclose(self) -> None:
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def _write(self, rank: int) -> AsyncIterator[pb.Command]:
        while (command := await self.commands[rank].get()) is not None:
            yield command

    async def _read(self, stub: ShardStub, rank: int) -> None:
        cause = "it closed its stream"
        metrics.SHARD_UP.labels(self._replica, rank).set(1)
        try:
            async for result in stub.Run(self._write(rank), metadata=self._credentials):
                self.results[rank].put_nowait(result)
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
        except asyncio.CancelledError:  # also how gRPC reports that the shard has taken another router
            cause = "its stream was cancelled"
        self.commands[rank].put_nowait(None)  # gRPC leaves the writer waiting when a call fails
        metrics.SHARD_UP.labels(self._replica, rank).set(0)
        if not self.lost.done():
            self.lost.set_result(ShardLostError(f"lost shard {rank}: {cause}"))
        for answers in self.results:
            answers.put_nowait(None)


class ShardClient:
    """Outlives the shards' processes: `connect` finds whichever ones listen at an address now."""

    info: pb.ShardInfo  # rank 0's
    size: int
    num_blocks: int

    def __init__(self, replica: int, secret: str) -> None:
        self.replica, self._secret = replica, secret
        self._master_address = ""
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._streams = _Streams([], replica, secret)
        self._longest_step_seconds = 0.0
        self.is_late = False  # with the step that is awaited now
        self.on_late: Callable[[], None] = lambda: None

    @property
    def lost(self) -> asyncio.Future[ShardLostError]:
        return self._streams.lost

    async def connect(self, master_address: str) -> None:
        await self.describe(master_address)
        stubs = [self._stub(address) for address in self._addresses(self.info)]
        self._streams = _Streams(stubs, self.replica, self._secret)

    async def describe(self, master_address: str) -> None:
        """Wait for the shards, however long they take to load."""
        await self.aclose()
        self._master_address = master_address
        while not (infos := await self._describe_all()):
            await asyncio.sleep(_RETRY_SECONDS)
        for info in infos:
            for name in _SAME_ON_ALL_RANKS:
                if (theirs := getattr(info, name)) != (expected := getattr(infos[0], name)):
                    raise FatalError(f"shard {info.rank} has {name} {theirs}, but shard 0 has {expected}")
        self.info, self.size, self.num_blocks = infos[0], len(infos), min(info.num_blocks for info in infos)

    async def run(self, command: pb.Command, timeout_seconds: float) -> pb.StepResult:
        self.send(command)
        return await self.receive(command.step.id, timeout_seconds)

    def send(self, command: pb.Command) -> None:
        for queue in self._streams.commands:
            queue.put_nowait(command)

    async def receive(self, step_id: int, timeout_seconds: float) -> pb.StepResult:
        """Rank 0's result for the oldest unanswered step, which counts as finite only if every rank's is."""
        results: list[pb.StepResult] = []
        started = time.monotonic()
        alarm = asyncio.get_running_loop().call_later(_LATE_SECONDS + self._longest_step_seconds, self._note_late)
        try:
            async with asyncio.timeout(timeout_seconds):
                for answers in self._streams.results:
                    if (result := await answers.get()) is None:
                        raise self.lost.result()
                    results.append(result)
        except TimeoutError:
            silent = [str(rank) for rank in range(len(results), self.size) if self._streams.results[rank].empty()]
            problem = f"no answer from shard {', '.join(silent)} within {timeout_seconds:g} s (--step-timeout)"
            raise ShardLostError(problem) from None
        finally:
            alarm.cancel()
            self.is_late = False
        self._longest_step_seconds = max(_DECAY_PER_STEP * self._longest_step_seconds, time.monotonic() - started)
        if any(result.step_id != step_id for result in results):
            raise FatalError("the shards answered different steps")
        results[0].finite = all(result.finite for result in results)
        return results[0]

    async def prepare_grammar(self, grammar: str) -> str:
        """Returns what is wrong with it, if anything. A shard that misses this compiles it when it is first used."""
        request = pb.PrepareGrammarRequest(grammar=grammar)
        try:
            reply = await self._stub(self._master_address).PrepareGrammar(
                request, timeout=_PREPARE_GRAMMAR_SECONDS, metadata=credentials(self._secret)
            )
        except grpc.aio.AioRpcError:
            return ""
        return str(reply.error)

    async def aclose(self) -> None:
        await self._streams.aclose()
        while self._channels:
            await self._channels.popitem()[1].close()

    def _note_late(self) -> None:
        self.is_late = True
        self.on_late()

    def _addresses(self, master: pb.ShardInfo) -> list[str]:
        return [self._master_address, *master.peer_addresses[1:]]

    def _stub(self, address: str) -> ShardStub:
        if address not in self._channels:
            self._channels[address] = grpc.aio.insecure_channel(address, channel_options(address))
        return ShardStub(self._channels[address])

    async def _describe_all(self) -> list[pb.ShardInfo]:
        """Empty if a shard died meanwhile. Rank 0 is asked again last, in case the group was replaced in between."""
        try:
            addresses = self._addresses(await self._describe(self._master_address, rank=0))
            return [await self._describe(addresses[rank], rank) for rank in reversed(range(len(addresses)))][::-1]
        except ShardLostError:
            return []

    async def _describe(self, address: str, rank: int) -> pb.ShardInfo:
        try:
            info: pb.ShardInfo = await self._stub(address).Describe(
                pb.DescribeRequest(), wait_for_ready=True, metadata=credentials(self._secret)
            )
        except grpc.aio.AioRpcError as error:
            kind = FatalError if error.code() == grpc.StatusCode.FAILED_PRECONDITION else ShardLostError
            raise kind(f"shard {rank} did not start: {error.details()}") from error
        if (version := info.protocol_version) != PROTOCOL_VERSION:
            raise FatalError(f"shard {rank} speaks protocol {version}, and this router {PROTOCOL_VERSION}")
        if info.rank != rank:
            raise FatalError(f"expected shard {rank} but found shard {info.rank}; check --master-shard-uds-path")
        return info
