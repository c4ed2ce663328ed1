"""The router's end of its supervision, with or without a launcher."""

import asyncio

from phalanx_launcher.lifeline import Inbox, Lifeline
from phalanx_launcher.settings import Values
from phalanx_launcher.welcome import announce
from phalanx_router import metrics
from phalanx_router.model import ModelInfo
from phalanx_router.supervision import Supervision


class Unsupervised(Supervision):
    def __init__(self, values: Values) -> None:
        self._values = values

    def report_serving(self, info: ModelInfo, ports: dict[str, int]) -> None:
        announce(self._values, info, ports)


class Supervised(Unsupervised):
    def __init__(self, values: Values, lifeline: Lifeline, inbox: Inbox) -> None:
        super().__init__(values)
        self._lifeline, self._inbox = lifeline, inbox
        self._replaced = asyncio.Event()
        self._note_generation(values["generation"])
        metrics.RESTARTS.labels("router").inc(values["router_restarts"])

    def report_serving(self, info: ModelInfo, ports: dict[str, int]) -> None:
        self._lifeline.send(ports=ports, ready=True)
        super().report_serving(info, ports)

    def report_recovered(self) -> None:
        self._lifeline.send(ready=True)

    async def replace_shards(self, generation: int, cause: str, explained_crashes: int) -> None:
        self._lifeline.send(replace=generation, cause=cause, explained_crashes=explained_crashes)
        if self.generation == generation:
            self._replaced.clear()
            await self._replaced.wait()

    async def listen(self) -> str:
        try:
            while "generation" in (message := await asyncio.to_thread(self._inbox.get)):
                self._note_generation(message["generation"])
        finally:
            self._inbox.put({})  # releases the thread
        return str(message["given_up"])

    def _note_generation(self, generation: int) -> None:
        metrics.RESTARTS.labels("shards").inc(generation - self.generation)
        self.generation = generation
        self._replaced.set()
