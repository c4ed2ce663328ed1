"""Keeping an engine going through failures of its shards.

The router holds every sequence's ids, so a failure is a preemption of all of them: the shards are replaced and
probed, and the sequences are computed again. Detokenizing and stop strings never notice.
"""

import asyncio
import logging
from collections.abc import Callable

from phalanx.internal.errors import FatalError
from phalanx_router import metrics
from phalanx_router.engine import Engine
from phalanx_router.shards import ShardGroup, ShardLostError
from phalanx_router.supervision import Supervision

logger = logging.getLogger(__name__)


class Recovery:
    def __init__(
        self,
        shards: ShardGroup,
        engine: Engine,
        supervision: Supervision,
        timeout_seconds: float,
        adopt: Callable[[], None],
    ) -> None:
        """`adopt` is called on new shards before they are used, and raises FatalError if they will not do."""
        self._shards, self._engine, self._supervision = shards, engine, supervision
        self._timeout_seconds = timeout_seconds
        self._adopt = adopt
        self._generation = supervision.generation  # of the shards that the engine talks to
        self._cause = ""

    async def start(self) -> None:
        """Shards may die, or be stuck where a dead router left them. Any other fault at start would come again."""
        try:
            await self._engine.start()
        except ShardLostError as error:
            await self._recover(error)

    async def run(self) -> None:
        """Runs until it is cancelled, or raises FatalError when the shards do not come back in time."""
        while True:
            try:
                await self._engine.run()
            except FatalError as error:
                with metrics.RECOVERY_SECONDS.time():
                    await self._recover(error)

    async def _recover(self, error: FatalError) -> None:
        self._note(error)
        explained_crashes = self._engine.suspend(self._cause)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                while not await self._try_new_shards(explained_crashes):
                    explained_crashes = 0
        except TimeoutError:
            limit = f"{self._timeout_seconds:g} s (--recovery-timeout)"
            raise FatalError(f"the shards did not recover within {limit}: {self._cause}") from None
        logger.info("recovered")
        self._supervision.report_recovered()

    async def _try_new_shards(self, explained_crashes: int) -> bool:
        await self._supervision.replace_shards(self._generation, self._cause, explained_crashes)
        self._generation = self._supervision.generation
        try:
            await self._shards.connect()
            self._generation = self._supervision.generation  # they may have been replaced again while loading
            self._adopt()
            await self._engine.start()
        except FatalError as error:
            self._note(error)
            return False
        return True

    def _note(self, error: FatalError) -> None:
        self._cause = str(error)
        logger.warning(f"the shards failed: {error}")
