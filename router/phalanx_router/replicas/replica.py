"""One replica of a language model: keeps its engine going through failures of its shards.

The router holds every sequence's ids, so a failure is a preemption of all of them. They are computed again, on
another replica or on this one's next shards. Detokenizing and stop strings never notice.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import NoReturn

from phalanx.internal.awake import awake_timeout
from phalanx.internal.errors import FatalError
from phalanx.internal.tasks import race
from phalanx_router.engine.engine import Engine
from phalanx_router.lifecycle.stream_client import WorkerLostError
from phalanx_router.lifecycle.supervision import WorkerGroup, WorkersRecalledError
from phalanx_router.replicas.shard_client import ShardClient
from phalanx_router.telemetry import metrics

logger = logging.getLogger(__name__)


class Replica:
    def __init__(
        self,
        engine: Engine,
        groups: Sequence[WorkerGroup],
        is_first_start: bool,
        timeout_seconds: float,
        adopt: Callable[[Engine], None],
    ) -> None:
        """`groups` are those of all the model's replicas.

        `adopt` is called on new shards before they are used, and raises FatalError if they will not do.
        """
        self.engine = engine
        self.cause = ""  # of the latest failure
        self.failed_at = 0.0
        self.on_change: Callable[[], None] = lambda: None  # the engine has come up or gone down
        self._groups, self._group = groups, groups[engine.shards.replica]
        self._timeout_seconds = timeout_seconds
        self._adopt = adopt
        self._down_since: float | None = None
        self._is_starting = is_first_start

    async def run(self) -> NoReturn:
        async with aclosing(self.engine.shards):
            await self._group.use(self._serve, self._recover)

    async def _serve(self, address: str) -> NoReturn:
        is_limited = not self._is_starting and self._timeout_seconds > 0
        try:
            async with awake_timeout(self._timeout_seconds if is_limited else None):
                await self.engine.shards.connect(address)
                self.engine.liveness.reference.check_kernels(self.engine.shards.info)
                self._adopt(self.engine)
                await self.engine.start()
        except TimeoutError:
            limit = f"{self._timeout_seconds:g} s (--recovery-timeout)"
            raise WorkerLostError(f"they did not load within {limit}") from None
        if self._down_since is not None:
            self.engine.metrics(metrics.RECOVERY_SECONDS).observe(time.monotonic() - self._down_since)
            logger.info("recovered", extra={"replica": self._group.replica})
        self._down_since, self._is_starting = None, False
        self._group.report_up(self.engine.liveness.reference.baseline)
        self.on_change()
        await self.engine.run()

    async def _recover(self, error: FatalError) -> bool:
        """No crash is excused at once: it takes several to find the request behind them."""
        if self._is_starting:
            _raise_if_lasting(error, self._group, len(self._groups))
        self.cause, self.failed_at = str(error), time.monotonic()
        self._down_since = self._down_since or self.failed_at
        if is_crash := not isinstance(error, WorkersRecalledError):
            logger.warning(f"the shards failed: {error}", extra={"replica": self._group.replica})
        for replica in self.engine.suspend(self.cause, is_crash):
            self._groups[replica].report_explained_crash()
        self.on_change()
        await self.engine.shards.aclose()  # calls to a host that is gone would not end by themselves
        return False


async def first_loaded(groups: Sequence[WorkerGroup], secret: str, is_first_start: bool) -> ShardClient:
    """Whichever replica's shards describe themselves first. They are not connected."""

    async def loaded(group: WorkerGroup) -> ShardClient:
        async def on_failure(error: FatalError) -> bool:
            if is_first_start:
                _raise_if_lasting(error, group, len(groups))
            return False

        async with aclosing(ShardClient(group.replica, secret)) as shards:
            await group.use(shards.describe, on_failure)
            return shards

    return await race(*map(loaded, groups))


def _raise_if_lasting(error: FatalError, group: WorkerGroup, num_replicas: int) -> None:
    """Shards may die, or be stuck where a dead router left them. Any other fault at start would come again."""
    if not isinstance(error, WorkerLostError):
        raise (FatalError(f"replica {group.replica}: {error}") if num_replicas > 1 else error) from None
