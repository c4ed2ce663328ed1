"""The router's end of its supervision, with or without a launcher."""

import asyncio
from pathlib import Path

from phalanx.internal.protocol import socket_address
from phalanx_launcher.commands.welcome import announce
from phalanx_launcher.config.settings import Values
from phalanx_launcher.supervision.control_channel import ControlChannel, Inbox
from phalanx_launcher.supervision.tensor_workers import LauncherHost
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.lifecycle.supervision import GroupState, Supervision
from phalanx_router.telemetry import metrics


class Unsupervised(Supervision):
    def __init__(self, values: Values) -> None:
        super().__init__([GroupState(address=socket_address(Path(path))) for path in values["master_shard_uds_path"]])
        self._values = values

    def report_serving(self, registry: Registry, ports: dict[str, int]) -> None:
        announce(self._values, registry, ports)


class Supervised(Supervision):
    def __init__(self, values: Values, lifeline: ControlChannel, inbox: Inbox) -> None:
        super().__init__([GroupState()] * values["num_replicas"])
        self.is_first_start = not values["has_served"]
        self._values, self._lifeline, self._inbox = values, lifeline, inbox
        self._host = LauncherHost(values, lifeline)
        if values["model_repository"] is not None:
            self.tensor_host = self._host
        metrics.RESTARTS.labels("router").inc(values["router_restarts"])
        metrics.RESTARTS.labels("shards")

    def report_serving(self, registry: Registry, ports: dict[str, int]) -> None:
        self._lifeline.send(ports=ports)
        announce(self._values, registry, ports)

    def report_up(self, replica: int, generation: int) -> None:
        self._lifeline.send(replica=replica, up=generation)

    def report_explained_crash(self, replica: int) -> None:
        self._lifeline.send(replica=replica, explained_crash=True)

    async def replace_shards(self, replica: int, generation: int, cause: str) -> None:
        self._lifeline.send(replica=replica, replace=generation, cause=cause)
        await self.wait_for(replica, lambda state: state.generation > generation)

    async def listen(self) -> str:
        try:
            while "given_up" not in (message := await asyncio.to_thread(self._inbox.get)):
                if "dead_worker" in message:
                    self._host.hear_launcher(message)
                    continue
                replica, state = message["replica"], GroupState(**message["group"])
                metrics.RESTARTS.labels("shards").inc(state.failures - self.groups[replica].failures)
                self.note(replica, state)
        finally:
            self._inbox.put({})  # releases the thread
        return str(message["given_up"])
