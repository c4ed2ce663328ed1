"""The workers of tensor models, at both ends of the router's lifeline.

The router decides when one starts and ends. The launcher is the parent of all, so none outlives it or the router,
and it reports why one has died. A worker is never restarted in place: the router asks for another.
"""

import asyncio
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from phalanx_launcher.config.settings import Values, options_from
from phalanx_launcher.supervision.child_process import ChildProcess, Message, first_of
from phalanx_launcher.supervision.control_channel import ControlChannel
from phalanx_launcher.supervision.restarts import RestartBudget
from phalanx_router.tensor_models.hosting import Death, Process, RepositoryOptions

_INHERITED = ("log_level", "json_output", "private_directory", "tensor_device")


class TensorWorkers:
    """The launcher's end."""

    def __init__(self, values: Values, tell_router: Callable[[Message], None]) -> None:
        self._values, self._tell_router = values, tell_router
        self._dismissals: dict[str, asyncio.Future[None]] = {}  # by the worker's id
        self._lives: set[asyncio.Task[None]] = set()

    def hear_router(self, message: Message) -> None:
        if worker_id := message.get("start_worker"):
            self._dismissals[worker_id] = dismissal = asyncio.Future[None]()
            self._lives.add(life := asyncio.create_task(self._live(worker_id, message["values"], dismissal)))
            life.add_done_callback(self._lives.discard)
        elif (worker_id := message.get("kill_worker")) in self._dismissals:
            self._dismissals.pop(worker_id).set_result(None)

    async def stop(self) -> None:
        while self._dismissals:
            self._dismissals.popitem()[1].set_result(None)
        if self._lives:
            await asyncio.wait(self._lives)

    async def _live(self, worker_id: str, values: Values, dismissal: asyncio.Future[None]) -> None:
        inherited = {name: self._values[name] for name in _INHERITED}
        try:
            worker = await ChildProcess.start(f"worker {values['label']}", {**values, **inherited})
        except OSError as error:
            self._tell_router({"dead_worker": worker_id, "death": Death(f"cannot start a worker: {error}", False)})
            return
        await first_of([worker.down, dismissal])
        if not dismissal.done():
            cause = worker.down.result() or f"{worker.name} was stopped from outside"
            self._tell_router({"dead_worker": worker_id, "death": Death(cause, worker.has_reported)})
        await worker.kill()  # `stop` would have it clear away the private directory
        Path(values["socket_path"]).unlink(missing_ok=True)


class LauncherHost:
    """The router's end."""

    def __init__(self, values: Values, lifeline: ControlChannel) -> None:
        self.options = options_from(RepositoryOptions, values)
        self._values, self._lifeline = values, lifeline
        self._deaths: dict[str, asyncio.Future[Death]] = {}

    def start(self, label: str, model_file: Path, config: Mapping[str, Any]) -> Process:
        worker_id = uuid.uuid4().hex[:12]
        socket_path = self.options.private_directory / worker_id
        values = {"label": label, "model_file": str(model_file), "config": config, "socket_path": str(socket_path)}
        self._lifeline.send(start_worker=worker_id, values=values)
        self._deaths[worker_id] = asyncio.Future()
        return Process(socket_path, self._deaths[worker_id], partial(self._kill, worker_id))

    def new_budget(self) -> RestartBudget:
        return RestartBudget(self._values["max_restarts"], self._values["restart_window"])

    def hear_launcher(self, message: Message) -> None:
        if death := self._deaths.pop(message["dead_worker"], None):
            death.set_result(Death(*message["death"]))

    def _kill(self, worker_id: str) -> None:
        self._deaths.pop(worker_id, None)
        self._lifeline.send(kill_worker=worker_id)
