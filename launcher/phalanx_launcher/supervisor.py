"""Starting the router and its shards, restarting whichever fails, and stopping them in order."""

import asyncio
import logging
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx_launcher.restarts import RestartBudget
from phalanx_launcher.settings import Values
from phalanx_launcher.workers import GRACE_SECONDS, Message, Worker

logger = logging.getLogger(__name__)

# The router hears of a shard's death a moment before the launcher does, but the shard knows better why.
_DYING_SECONDS = 0.5


async def supervise(router_values: Values, shard_values: Sequence[Values]) -> None:
    """Returns after an orderly stop, and raises FatalError with the cause after any other."""
    await _Supervisor(router_values, shard_values).run()


class _Supervisor:
    def __init__(self, router_values: Values, shard_values: Sequence[Values]) -> None:
        self._router_values, self._shard_values = dict(router_values), shard_values
        self._budget = RestartBudget(router_values["max_restarts"], router_values["restart_window"])
        self._shards: list[Worker] = []
        self._router: Worker | None = None
        self._generation = 0  # how often the shards have been replaced
        self._complaint: asyncio.Future[str] = asyncio.Future()  # the router's, about this generation
        self._has_served = self._is_stopping = False

    async def run(self) -> None:
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        await self._start_shards()
        router = await self._start_router(restarts=0)
        jobs = [
            asyncio.create_task(job) for job in (self._keep_shards(), self._keep_router(router), self._drain(signals))
        ]
        try:
            for job in await _first_of(jobs):
                job.result()
        except FatalError as error:
            if self._router is not None:
                self._router.tell({"given_up": str(error)})  # for its requests' errors
                await _first_of([self._router.down], GRACE_SECONDS)
            raise
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)
            await asyncio.gather(*(worker.stop() for worker in [*self._shards, self._router] if worker))

    async def _drain(self, signals: asyncio.Queue[None]) -> None:
        """Shards are still restarted meanwhile, so that the last requests can finish."""
        await signals.get()
        logger.info("stopping; a second signal skips the draining")
        self._is_stopping = True
        if self._router is not None and not self._router.down.done():
            self._router.signal(signal.SIGTERM)
            limit = self._router_values["graceful_termination_timeout"] + GRACE_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(signals.get(), limit)

    async def _start_shards(self) -> None:
        self._shards = []
        for values in self._shard_values:
            self._shards.append(await Worker.start(f"shard {values['rank']}", values))

    async def _keep_shards(self) -> None:
        """The whole group is replaced, since the other ranks may be stuck in a collective with the one that failed."""
        while True:
            cause = await self._wait_for_shards_to_fail()
            await asyncio.gather(*(shard.kill() for shard in self._shards))
            await self._pause_for_restart("shards", cause)
            await self._start_shards()
            self._generation += 1
            self._complaint = asyncio.Future()
            if self._router is not None:
                self._router.tell({"generation": self._generation})

    async def _wait_for_shards_to_fail(self) -> str:
        downs = [shard.down for shard in self._shards]
        await _first_of([*downs, self._complaint])
        await _first_of(downs, _DYING_SECONDS)
        # One death brings others, whose reports are only of a lost peer.
        failed = min(
            (shard for shard in self._shards if shard.down.done()), key=attrgetter("has_reported"), default=None
        )
        if failed is None or failed.is_frozen:
            await asyncio.gather(*(shard.log_stacks() for shard in self._shards))
        if failed is None:
            return self._complaint.result()
        cause = failed.down.result() or f"{failed.name} was stopped from outside"
        if failed.has_reported and not self._has_served:  # the same files and settings would fail again
            raise FatalError(cause)
        return cause

    async def _start_router(self, restarts: int) -> Worker:
        generation = self._generation
        values = {**self._router_values, "generation": generation, "router_restarts": restarts}
        self._router = await Worker.start("router", values, self._hear_router)
        if self._generation > generation:
            self._router.tell({"generation": self._generation})
        return self._router

    async def _keep_router(self, router: Worker) -> None:
        """The shards stay as they are, and the new router takes them over."""
        restarts = 0
        while (cause := await asyncio.shield(router.down)) is not None:
            if router.gave_up or self._is_stopping or (router.has_reported and not self._has_served):
                raise FatalError(cause)
            await router.kill()
            await self._pause_for_restart("router", cause)
            restarts += 1
            router = await self._start_router(restarts)

    def _hear_router(self, message: Message) -> None:
        self._router_values |= message.get("ports", {})  # the next router keeps those that were picked as free
        if message.get("ready"):
            self._has_served = True
            self._budget.note_ready()
        self._budget.refund(message.get("explained_crashes", 0))
        if message.get("replace") == self._generation and not self._complaint.done():
            self._complaint.set_result(message["cause"])

    async def _pause_for_restart(self, what: str, cause: str) -> None:
        seconds = self._budget.spend(cause, time.monotonic())
        logger.warning(f"restarting the {what}: {cause}", extra={"pause_seconds": seconds})
        await asyncio.sleep(seconds)


async def _first_of(
    futures: Iterable[asyncio.Future[Any]], timeout_seconds: float | None = None
) -> set[asyncio.Future[Any]]:
    done, _ = await asyncio.wait(futures, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
    return done
