"""The client of one replica's shards: finds them through rank 0, and fans each step out to all of them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

import grpc

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.awake import AwakeTimer
from phalanx.internal.cache_groups import FULL_ATTENTION, Group
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import PROTOCOL_VERSION, credentials
from phalanx.internal.shard_pb2_grpc import ShardStub
from phalanx_router.lifecycle.stream_client import StreamClient, WorkerLostError

_RETRY_SECONDS = 0.05
_PREPARE_GRAMMAR_SECONDS = 30
# A step is late once it has taken this much longer than the recent longest, since a CPU's can take many seconds.
_LATE_SECONDS = 2
# It has stalled after this much more, and the longest again. Moving its sequences costs a prefill of each.
_STALLED_SECONDS = 8
_DECAY_PER_STEP = 0.99
_SAME_ON_ALL_RANKS = (
    "cache_groups",
    "model_path",
    "dtype",
    "compute_dtype",
    "kv_cache_dtype",
    "device",
    "kernels",
    "batch_invariant",
    "adapters",
)


class ShardClient(StreamClient[pb.Command, pb.StepResult]):
    """`connect` finds whichever shards listen at an address now."""

    info: pb.ShardInfo  # rank 0's
    num_blocks: int  # these two are the least of any rank
    num_states: int
    cache_groups: Sequence[Group]

    def __init__(self, replica: int, secret: str) -> None:
        super().__init__()
        self.replica, self._secret = replica, secret
        self.size = 0  # until they have described themselves
        self._master_address = ""
        self._longest_step_seconds = 0.0
        self.is_late = self.is_stalled = False  # with the step that is awaited now
        self.on_late: Callable[[], None] = lambda: None  # when either has changed

    async def connect(self, master_address: str) -> None:
        await self.describe(master_address)
        stubs = [self._stub(address) for address in self._addresses(self.info)]
        self._open([partial(stub.Run, metadata=credentials(self._secret)) for stub in stubs])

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
        groups = self.info.cache_groups
        self.cache_groups = [
            Group(each.window, each.is_recurrent, each.is_encoder_output) for each in groups
        ] or FULL_ATTENTION
        self.num_states = min(info.num_states for info in infos)

    async def run(self, command: pb.Command, timeout_seconds: float) -> pb.StepResult:
        self.send(command)
        return await self.receive(command.step.id, timeout_seconds)

    async def receive(self, step_id: int, timeout_seconds: float) -> pb.StepResult:
        """Rank 0's result for the oldest unanswered step, which counts as finite only if every rank's is."""
        started = time.monotonic()
        self._alarm = AwakeTimer(_LATE_SECONDS + self._longest_step_seconds, self._note_late)
        try:
            results = await self._receive(timeout_seconds)
        finally:
            self._alarm.cancel()
            if self.is_late:  # another replica's sequences may have had nowhere to go
                asyncio.get_running_loop().call_soon(self.on_late)
            self.is_late = self.is_stalled = False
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

    async def hold_images(self, request: pb.HoldImagesRequest) -> pb.HoldImagesReply:
        try:
            reply: pb.HoldImagesReply = await self._stub(self._master_address).HoldImages(
                request, metadata=credentials(self._secret)
            )
        except grpc.aio.AioRpcError as error:
            raise WorkerLostError(f"shard 0 did not take an image: {error.details()}") from error
        return reply

    def _name(self, ranks: Sequence[int]) -> str:
        return f"shard {', '.join(map(str, ranks))}"

    def _note_late(self) -> None:
        self.is_late = True
        self._alarm = AwakeTimer(_STALLED_SECONDS + self._longest_step_seconds, self._note_stalled)
        self.on_late()

    def _note_stalled(self) -> None:
        self.is_stalled = True
        self.on_late()

    def _addresses(self, master: pb.ShardInfo) -> list[str]:
        return [self._master_address, *master.peer_addresses[1:]]

    def _stub(self, address: str) -> ShardStub:
        return ShardStub(self._channel(address))

    async def _describe_all(self) -> list[pb.ShardInfo]:
        """Empty if a shard died meanwhile. Rank 0 is asked again last, in case the group was replaced in between."""
        try:
            addresses = self._addresses(await self._describe(self._master_address, rank=0))
            return [await self._describe(addresses[rank], rank) for rank in reversed(range(len(addresses)))][::-1]
        except WorkerLostError:
            return []

    async def _describe(self, address: str, rank: int) -> pb.ShardInfo:
        try:
            info: pb.ShardInfo = await self._stub(address).Describe(
                pb.DescribeRequest(), wait_for_ready=True, metadata=credentials(self._secret)
            )
        except grpc.aio.AioRpcError as error:
            kind = FatalError if error.code() == grpc.StatusCode.FAILED_PRECONDITION else WorkerLostError
            raise kind(f"shard {rank} did not start: {error.details()}") from error
        if (version := info.protocol_version) != PROTOCOL_VERSION:
            raise FatalError(f"shard {rank} speaks protocol {version}, and this router {PROTOCOL_VERSION}")
        if info.rank != rank:
            raise FatalError(f"expected shard {rank} but found shard {info.rank}; check --master-shard-uds-path")
        return info
