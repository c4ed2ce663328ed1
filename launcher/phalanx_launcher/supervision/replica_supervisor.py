"""Keeping every replica's group of shards running, and restarting them in turn when asked to."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import count
from operator import attrgetter

from phalanx.internal.errors import FatalError
from phalanx_launcher.config.settings import Values
from phalanx_launcher.supervision.child_process import GRACE_SECONDS, Message, first_of
from phalanx_launcher.supervision.placement import Placement, Shard
from phalanx_launcher.supervision.restarts import RestartBudget
from phalanx_router.lifecycle.supervision import GroupState

logger = logging.getLogger(__name__)

# The router hears of a shard's death a moment before the launcher does, but the shard knows better why.
_DYING_SECONDS = 0.5
_RECALL = "the launcher got SIGHUP"


class _Group:
    def __init__(self, replica: int, values: Values) -> None:
        self.replica = replica
        self.name = f"the shards of replica {replica}" if values["num_replicas"] > 1 else "the shards"
        self.budget = RestartBudget(values["max_restarts"], values["restart_window"])
        self.state = GroupState()
        self.shards: Sequence[Shard] = []
        self.is_up = False  # the router has said that this generation passed its probe
        self.is_resting = False  # it has used up its budget
        self.complaint: asyncio.Future[str] = asyncio.Future()  # the router's, about this generation
        self.recall: asyncio.Future[None] = asyncio.Future()


class ReplicaSupervisor:
    def __init__(self, values: Values, placement: Placement, tell_router: Callable[[Message], None]) -> None:
        self.has_served = False
        self.is_draining = False  # then only what fails is restarted
        self._groups = [_Group(replica, values) for replica in range(values["num_replicas"])]
        self._placement, self._tell_router = placement, tell_router
        self._rest_seconds: float = values["restart_window"]
        self._changed = asyncio.Event()
        self._is_roll_wanted = asyncio.Event()

    @property
    def states(self) -> list[Message]:
        return [asdict(group.state) for group in self._groups]

    def jobs(self) -> list[asyncio.Task[None]]:
        """One raises FatalError when there is no more hope."""
        return [asyncio.create_task(job) for job in (*map(self._keep, self._groups), self._roll())]

    def restart_in_turn(self) -> None:
        self._is_roll_wanted.set()

    def hear_router(self, message: Message) -> None:
        if "replica" not in message:
            return
        group = self._groups[message["replica"]]
        if message.get("explained_crash"):
            group.budget.refund(1)
        elif message.get("up") == group.state.generation and group.state.address is not None:
            group.is_up = not group.recall.done()
            group.budget.note_ready()
            self._changed.set()
        elif message.get("replace") == group.state.generation and not group.complaint.done():
            group.is_up = False
            group.complaint.set_result(message["cause"])

    async def stop(self) -> None:
        await asyncio.gather(*(shard.stop() for group in self._groups for shard in group.shards))
        await self._placement.aclose()

    async def _keep(self, group: _Group) -> None:
        """The whole group is replaced, since the other ranks may be stuck in a collective with the one that failed."""
        for generation in count():
            group.shards, address = await self._placement.start(group.replica)
            group.complaint, group.recall = asyncio.Future(), asyncio.Future()
            failures = group.state.failures + (generation > 0 and not group.state.is_planned)
            self._publish(group, replace(group.state, generation=generation, failures=failures, address=address))
            await first_of([*(shard.down for shard in group.shards), group.complaint, group.recall])
            if group.recall.done():
                logger.info(f"restarting {group.name}: {_RECALL}")
                self._publish(group, replace(group.state, address=None, cause=_RECALL, is_planned=True))
                await first_of([group.complaint], GRACE_SECONDS)  # by which the router says that it has let go
                await asyncio.gather(*(shard.kill() for shard in group.shards))
            else:
                cause = await self._examine_failure(group)
                await asyncio.gather(*(shard.kill() for shard in group.shards))
                await self._pause(group, cause)

    async def _examine_failure(self, group: _Group) -> str:
        await first_of([shard.down for shard in group.shards], _DYING_SECONDS)
        # One death brings others, whose reports are only of a lost peer.
        failed = min(
            (shard for shard in group.shards if shard.down.done()), key=attrgetter("has_reported"), default=None
        )
        if failed is None:
            cause = group.complaint.result()
        else:
            cause = failed.down.result() or f"{failed.name} was stopped from outside"
            if failed.has_reported and not self.has_served:  # the same files and settings would fail again
                raise FatalError(cause)
        self._publish(group, replace(group.state, address=None, cause=cause, is_planned=False))
        if failed is None or failed.is_frozen:
            await asyncio.gather(*map(_log_stacks, group.shards))
        return cause

    async def _pause(self, group: _Group, cause: str) -> None:
        """One broken GPU should not end the replicas on the others."""
        try:
            await group.budget.pause(group.name, cause)
        except FatalError as error:
            group.is_resting = True
            if not self.has_served or all(each.is_resting for each in self._groups):
                raise
            logger.error(f"{error}; {group.name} will be tried again in {self._rest_seconds:g} s, or on SIGHUP")
            self._changed.set()
            await first_of([group.recall], self._rest_seconds)
            group.is_resting = False

    async def _roll(self) -> None:
        while True:
            await self._is_roll_wanted.wait()
            await self._until_settled()
            self._is_roll_wanted.clear()
            # Those that rest go first, so that they can take the streams of the others.
            for group in sorted(self._groups, key=lambda group: not group.is_resting):
                if self.is_draining:
                    break
                group.is_up = group.is_resting = False
                if not group.recall.done():
                    group.recall.set_result(None)
                await self._until_settled()
                if group.is_resting:  # the same might happen to each
                    logger.error(f"{group.name} did not come back, so the other replicas are not restarted")
                    break
            else:
                logger.info("restarted every replica" if self._groups else "SIGHUP does not restart tensor models")

    async def _until_settled(self) -> None:
        while not all(group.is_up or group.is_resting for group in self._groups):
            self._changed.clear()
            await self._changed.wait()

    def _publish(self, group: _Group, state: GroupState) -> None:
        group.state, group.is_up = state, False
        self._tell_router({"replica": group.replica, "group": asdict(state)})


async def _log_stacks(shard: Shard) -> None:
    logger.warning(f"stacks of {shard.name}:\n{await shard.stacks() or 'it gave none'}")
