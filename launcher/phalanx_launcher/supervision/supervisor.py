"""The launcher's main loop: run the router and the models, restart the router if it fails, and stop them in order."""

import asyncio
import logging
import signal
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import replace

from phalanx.internal.control import GroupNews, RouterMessage, RouterServing, StartModel, encode
from phalanx.internal.errors import FatalError
from phalanx.internal.tasks import first_of, first_result, running
from phalanx_launcher.supervision import hangups
from phalanx_launcher.supervision.child_process import GRACE_SECONDS, ChildProcess
from phalanx_launcher.supervision.model_table import ModelTable
from phalanx_launcher.supervision.pinned_files import FilesChangedError, PinnedFiles, prompting_files, vocabulary_files
from phalanx_launcher.supervision.placement import Placement, TensorWorkerPlacement, log_stacks
from phalanx_launcher.supervision.restarts import RestartBudget
from phalanx_launcher.supervision.start_messages import Environment, StartRouter
from phalanx_router.options import RouterOptions

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, options: RouterOptions, placements: Mapping[str, Placement], environment: Environment) -> None:
        """The placements are those of the router's language models, by key."""
        self._options, self._environment = options, environment
        self._budget = RestartBudget(options.max_restarts, options.restart_window)
        self._models = ModelTable(placements, self._place, options, self._tell_router)
        self._router: ChildProcess | None = None
        self._is_draining = False
        self._vocabulary_files = PinnedFiles(vocabulary_files(options.language_models))
        self._prompting_files = PinnedFiles(prompting_files(options.language_models))

    async def run(self) -> None:
        """Returns after an orderly stop, and raises FatalError with the cause after any other."""
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, signals.put_nowait, None)
        models = (model.run() for model in self._models.configured)
        async with aclosing(self), running(*models, self._keep_router(), self._drain(signals)) as jobs:
            try:
                with hangups.otherwise(lambda: loop.call_soon_threadsafe(self._models.restart_in_turn)):
                    await first_result(jobs)
            except FatalError:
                if self._router is not None:  # which has been told, and gives its requests their errors
                    await first_of([self._router.down], GRACE_SECONDS)
                raise

    async def aclose(self) -> None:
        await asyncio.gather(self._models.aclose(), *([self._router.stop()] if self._router else []))

    async def _drain(self, signals: asyncio.Queue[None]) -> None:
        """Workers are still restarted meanwhile, so that the last requests can finish."""
        await signals.get()
        logger.info("stopping; a second signal skips the draining")
        self._is_draining = True
        for model in self._models.configured:
            model.is_draining = True
        if self._router is not None and not self._router.down.done():
            self._router.signal(signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(signals.get(), self._options.graceful_termination_timeout + GRACE_SECONDS)

    async def _keep_router(self) -> None:
        """The shards stay as they are, and the new router takes them over. It loads its tensor models anew."""
        while True:
            start = StartRouter("router", self._environment, self._options)
            self._router = router = await ChildProcess.start(start.name, encode(start), self._hear_router)
            if self._options.router_timeout:
                router.watch_event_loop(self._options.router_timeout)
            for model in self._models.configured:
                for news in model.news:
                    router.tell(news)
            if (cause := await asyncio.shield(router.down)) is None:
                return
            if router.is_frozen:
                await log_stacks(router)
            if router.gave_up or self._is_draining or (router.has_reported and not self._options.has_served):
                raise FatalError(cause)
            await router.kill()
            await self._models.stop_routers_models()
            await self._budget.pause("the router", cause)
            await self._check_routers_files()
            self._options = replace(self._options, restarts=self._options.restarts + 1)

    async def _check_routers_files(self) -> None:
        try:
            await self._vocabulary_files.check()
        except FilesChangedError as error:
            raise FatalError(f"cannot restart the router: {error}") from error
        if changed := await self._prompting_files.changed():  # which is no reason to end a server
            logger.warning(f"the new router reads files that have changed since the start: {', '.join(changed)}")

    def _place(self, message: StartModel) -> Placement:
        assert self._environment.private_directory is not None
        socket_path = self._environment.private_directory / message.model_key
        return TensorWorkerPlacement(message.worker, self._environment, socket_path)

    def _tell_router(self, news: GroupNews) -> None:
        if self._router is not None:
            self._router.tell(news)

    def _hear_router(self, message: RouterMessage) -> None:
        if isinstance(message, RouterServing):
            # The next router keeps the ports that were picked as free.
            self._options = replace(self._options, **vars(message.ports), has_served=True)
            self._budget.note_ready()
        else:
            self._models.hear_router(message)
