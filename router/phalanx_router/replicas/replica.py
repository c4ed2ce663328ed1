"""Keeping one engine going through failures of its shards.

The router holds every sequence's ids, so a failure is a preemption of all of them. They are computed again, on
another replica or on this one's next shards. Detokenizing and stop strings never notice.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import NoReturn

from phalanx.internal.errors import FatalError
from phalanx_router.engine.engine import Engine
from phalanx_router.lifecycle.supervision import ShardsRecalledError, Supervision
from phalanx_router.replicas.shard_client import ShardClient, ShardLostError
from phalanx_router.telemetry import metrics

logger = logging.getLogger(__name__)


class Replica:
    def __init__(
        self, engine: Engine, supervision: Supervision, timeout_seconds: float, adopt: Callable[[Engine], None]
    ) -> None:
        """`adopt` is called on new shards before they are used, and raises FatalError if they will not do."""
        self.engine = engine
        self.cause = ""  # of the latest failure
        self.failed_at = 0.0
        self._number = engine.shards.replica
        self._supervision = supervision
        self._timeout_seconds = timeout_seconds
        self._adopt = adopt
        self._down_since: float | None = None
        self._is_starting = supervision.is_first_start

    async def run(self, on_change: Callable[[], None]) -> NoReturn:
        """`on_change` is called whenever the engine has come up or gone down."""
        supervision = self._supervision
        while True:
            generation, address = await supervision.find_shards(self._number)
            try:
                await supervision.unless_lost(self._number, generation, self._start(address))
                self._note_up(generation)
                on_change()
                await supervision.unless_lost(self._number, generation, self.engine.run())
            except FatalError as error:
                # Shards may die, or be stuck where a dead router left them. Any other fault at start would come again.
                if self._is_starting and not isinstance(error, ShardLostError):
                    raise _naming_replica(error, self._number, supervision) from None
                self._note_down(error)
                on_change()
            await self.engine.shards.aclose()  # calls to a host that is gone would not end by themselves
            await supervision.replace_shards(self._number, generation, self.cause)

    async def _start(self, address: str) -> None:
        is_limited = not self._is_starting and self._timeout_seconds > 0
        try:
            async with asyncio.timeout(self._timeout_seconds if is_limited else None):
                await self.engine.shards.connect(address)
                self._adopt(self.engine)
                await self.engine.start()
        except TimeoutError:
            raise ShardLostError(f"they did not load within {self._timeout_seconds:g} s (--recovery-timeout)") from None

    def _note_up(self, generation: int) -> None:
        if self._down_since is not None:
            metrics.RECOVERY_SECONDS.observe(time.monotonic() - self._down_since)
            logger.info("recovered", extra={"replica": self._number})
        self._down_since, self._is_starting = None, False
        self._supervision.report_up(self._number, generation)

    def _note_down(self, error: FatalError) -> None:
        self.cause, self.failed_at = str(error), time.monotonic()
        self._down_since = self._down_since or self.failed_at
        if is_crash := not isinstance(error, ShardsRecalledError):
            logger.warning(f"the shards failed: {error}", extra={"replica": self._number})
        for replica in self.engine.suspend(self.cause, is_crash):
            self._supervision.report_explained_crash(replica)


async def first_loaded(supervision: Supervision, secret: str) -> ShardClient:
    """Whichever replica's shards describe themselves first. They are not connected."""
    jobs = [asyncio.create_task(_loaded(supervision, number, secret)) for number in range(len(supervision.groups))]
    try:
        return await next(asyncio.as_completed(jobs))
    finally:
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)


async def _loaded(supervision: Supervision, number: int, secret: str) -> ShardClient:
    async with aclosing(ShardClient(number, secret)) as shards:
        while True:
            generation, address = await supervision.find_shards(number)
            try:
                await supervision.unless_lost(number, generation, shards.describe(address))
                return shards
            except FatalError as error:
                if supervision.is_first_start and not isinstance(error, ShardLostError):
                    raise _naming_replica(error, number, supervision) from None
                await supervision.replace_shards(number, generation, str(error))


def _naming_replica(error: FatalError, number: int, supervision: Supervision) -> FatalError:
    return FatalError(f"replica {number}: {error}") if len(supervision.groups) > 1 else error
