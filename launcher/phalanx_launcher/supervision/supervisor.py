"""Running the router and its workers, restarting the router if it fails, and stopping them all in order."""

import asyncio
import logging
import signal
from contextlib import suppress

from phalanx.internal.errors import FatalError
from phalanx_launcher.config.settings import Values
from phalanx_launcher.supervision.child_process import GRACE_SECONDS, ChildProcess, Message, first_of
from phalanx_launcher.supervision.placement import Placement
from phalanx_launcher.supervision.replica_supervisor import ReplicaSupervisor
from phalanx_launcher.supervision.restarts import RestartBudget
from phalanx_launcher.supervision.tensor_workers import TensorWorkers

logger = logging.getLogger(__name__)


async def supervise(values: Values, placement: Placement) -> None:
    """Returns after an orderly stop, and raises FatalError with the cause after any other."""
    await _Supervisor(values, placement).run()


class _Supervisor:
    def __init__(self, values: Values, placement: Placement) -> None:
        self._router_values = dict(values)
        self._budget = RestartBudget(values["max_restarts"], values["restart_window"])
        self._groups = ReplicaSupervisor(values, placement, self._tell_router)
        self._tensor_workers = TensorWorkers(values, self._tell_router)
        self._router: ChildProcess | None = None

    async def run(self) -> None:
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, signals.put_nowait, None)
        loop.add_signal_handler(signal.SIGHUP, self._groups.restart_in_turn)
        jobs = self._groups.jobs() + [asyncio.create_task(job) for job in (self._keep_router(), self._drain(signals))]
        try:
            for job in await first_of(jobs):
                job.result()
        except FatalError as error:
            if self._router is not None:
                self._router.tell({"given_up": str(error)})  # for its requests' errors
                await first_of([self._router.down], GRACE_SECONDS)
            raise
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)
            children = (self._groups, self._tensor_workers, self._router)
            await asyncio.gather(*(each.stop() for each in children if each is not None))

    async def _drain(self, signals: asyncio.Queue[None]) -> None:
        """Shards are still restarted meanwhile, so that the last requests can finish."""
        await signals.get()
        logger.info("stopping; a second signal skips the draining")
        self._groups.is_draining = True
        if self._router is not None and not self._router.down.done():
            self._router.signal(signal.SIGTERM)
            limit = self._router_values["graceful_termination_timeout"] + GRACE_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(signals.get(), limit)

    async def _keep_router(self) -> None:
        """The shards stay as they are, and the new router takes them over. It loads its tensor models anew."""
        restarts = 0
        while True:
            values = {**self._router_values, "router_restarts": restarts, "has_served": self._groups.has_served}
            self._router = router = await ChildProcess.start("router", values, self._hear_router)
            for replica, state in enumerate(self._groups.states):
                router.tell({"replica": replica, "group": state})
            if (cause := await asyncio.shield(router.down)) is None:
                return
            if router.gave_up or self._groups.is_draining or (router.has_reported and not self._groups.has_served):
                raise FatalError(cause)
            await router.kill()
            await self._tensor_workers.stop()
            await self._budget.pause("the router", cause)
            restarts += 1

    def _tell_router(self, message: Message) -> None:
        if self._router is not None:
            self._router.tell(message)

    def _hear_router(self, message: Message) -> None:
        if "ports" in message:
            self._router_values |= message["ports"]  # the next router keeps those that were picked as free
            self._groups.has_served = True
            self._budget.note_ready()
        self._groups.hear_router(message)
        self._tensor_workers.hear_router(message)
