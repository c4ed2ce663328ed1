"""The launcher's table of supervised models, to which the router's messages are dispatched.

A configured model is there from the start, outlives a router, and ends the server if it is given up. A model that the
router has started ends when the router says so or dies, and fails alone.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

from phalanx.internal.control import CrashExplained, GroupNews, GroupUp, ReplaceGroup, StartModel, StopModel
from phalanx.internal.errors import FatalError
from phalanx.internal.tasks import race
from phalanx_launcher.supervision.placement import Placement
from phalanx_launcher.supervision.replica_supervisor import ReplicaSupervisor
from phalanx_router.options import RouterOptions

logger = logging.getLogger(__name__)


class ModelTable:
    def __init__(
        self,
        configured: Mapping[str, Placement],
        place: Callable[[StartModel], Placement],
        settings: RouterOptions,
        tell_router: Callable[[GroupNews], None],
    ) -> None:
        self._place, self._settings, self._tell_router = place, settings, tell_router
        self._models = {key: ReplicaSupervisor(key, each, settings, tell_router) for key, each in configured.items()}
        self.configured = list(self._models.values())
        self._dismissals: dict[str, asyncio.Event] = {}  # of the models that the router has started, by key
        self._lives: set[asyncio.Task[None]] = set()

    def restart_in_turn(self) -> None:
        for model in self._settings.language_models:
            # With no limit on a recovery, a roll still needs one.
            self._models[model.key].restart_in_turn(model.recovery_timeout or self._settings.restart_window)
        if not self.configured:
            logger.info("SIGHUP does not restart tensor models")

    def hear_router(self, message: StartModel | StopModel | GroupUp | ReplaceGroup | CrashExplained) -> None:
        key = message.model_key
        if isinstance(message, StartModel):
            placement = self._place(message)
            self._models[key] = ReplicaSupervisor(
                key, placement, self._settings, self._tell_router, may_be_excused=True
            )
            self._dismissals[key] = asyncio.Event()
            self._lives.add(life := asyncio.create_task(self._live(key)))
            life.add_done_callback(self._lives.discard)
        elif key not in self._models:  # it has been given up, and the router has yet to hear
            pass
        elif isinstance(message, StopModel):
            self._dismissals[key].set()
        else:
            self._models[key].hear_router(message)

    async def stop_routers_models(self) -> None:
        for dismissal in self._dismissals.values():
            dismissal.set()
        if self._lives:
            await asyncio.wait(self._lives)

    async def aclose(self) -> None:
        workers = [worker for model in self.configured for worker in model.workers]
        await asyncio.gather(self.stop_routers_models(), *(worker.stop() for worker in workers))
        for model in self.configured:
            await model.placement.aclose()

    async def _live(self, key: str) -> None:
        model = self._models[key]
        try:
            with suppress(FatalError):  # the router has been told, and shows it in the model's status
                await race(model.run(), self._dismissals[key].wait())
        finally:
            del self._models[key], self._dismissals[key]
            # `stop` would have them clear away the private directory.
            await asyncio.gather(*(worker.kill() for worker in model.workers))
            await model.placement.aclose()
