"""What the router needs from whoever starts its shards."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from phalanx_router.replicas.shard_client import ShardLostError
from phalanx_router.tensor_models.hosting import Host

if TYPE_CHECKING:
    from phalanx_router.lifecycle.registry import Registry

Result = TypeVar("Result")

_RETRY_SECONDS = 1


@dataclass(frozen=True)
class GroupState:
    """The latest news of one replica's shards."""

    generation: int = 0  # how often they have been replaced
    address: str | None = None  # of rank 0; None while there are no shards to use
    cause: str = ""  # why the last ones went
    is_planned: bool = False  # they had not failed
    failures: int = 0  # how many of the replacements were not planned


class ShardsRecalledError(ShardLostError):
    """Healthy shards are about to be restarted."""


class Supervision:
    """For shards that were started separately, which someone else has to restart. The launcher has a subclass."""

    is_first_start = True  # no router has served from these shards or earlier ones
    tensor_host: Host | None = None  # if there is a repository

    def __init__(self, groups: list[GroupState]) -> None:
        self.groups = groups  # by replica
        self._changed = asyncio.Event()

    def report_serving(self, registry: "Registry", ports: dict[str, int]) -> None:
        """The models are ready for the first time."""

    def report_up(self, replica: int, generation: int) -> None:
        """These shards have passed their probe."""

    def report_explained_crash(self, replica: int) -> None:
        """One of its latest crashes was a request's doing."""

    async def replace_shards(self, replica: int, generation: int, cause: str) -> None:
        """Return once it is worth connecting again."""
        await asyncio.sleep(_RETRY_SECONDS)

    async def listen(self) -> str:
        """Keep `groups` current. Returns the cause, if it comes to the point that no more shards are started."""
        return await asyncio.Future[str]()

    def note(self, replica: int, state: GroupState) -> None:
        self.groups[replica] = state
        self._changed.set()

    async def wait_for(self, replica: int, condition: Callable[[GroupState], bool]) -> GroupState:
        while not condition(self.groups[replica]):
            self._changed.clear()
            await self._changed.wait()
        return self.groups[replica]

    async def find_shards(self, replica: int) -> tuple[int, str]:
        """Wait until the replica has shards, which may still be loading, and return their generation and address."""
        state = await self.wait_for(replica, lambda state: state.address is not None)
        return state.generation, str(state.address)

    async def unless_lost(self, replica: int, generation: int, job: Coroutine[Any, Any, Result]) -> Result:
        """Raises ShardLostError if the shards go first. A connection to a host that is gone shows nothing."""
        working = asyncio.create_task(job)
        gone = asyncio.create_task(self.wait_for(replica, lambda now: now.generation > generation or not now.address))
        try:
            await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            raise (ShardsRecalledError if gone.result().is_planned else ShardLostError)(gone.result().cause)
        finally:
            working.cancel()
            gone.cancel()
            await asyncio.gather(working, gone, return_exceptions=True)
