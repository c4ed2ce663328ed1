"""A shard on another host. A Ray actor there runs it as its child, just as the launcher would, and relays.

Only text, numbers, and lists of encoded control messages pass between the two ends, which Ray sends without pickle.
"""

import asyncio
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError

from phalanx import __version__
from phalanx.internal.control import decode, encode
from phalanx.internal.errors import FatalError
from phalanx.internal.tasks import first_of
from phalanx_launcher.supervision.child_process import ChildProcess
from phalanx_launcher.supervision.start_messages import StartShard
from phalanx_router.serving.ports import host_and_port

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_ANSWER_SECONDS = 2.0


@dataclass(frozen=True)
class ActorInfo:
    address: str  # where its shard will listen
    node: str
    gpus: list[str]


@dataclass(frozen=True)
class _LogLine:
    text: str


@dataclass(frozen=True)
class _ShardDown:
    cause: str | None
    has_reported: bool
    is_frozen: bool = False
    fallback: str = ""


class ShardActor:
    """The shard's control channel ends here, so the shard leaves when Ray ends the actor."""

    def __init__(self, launchers_version: str) -> None:
        if launchers_version != __version__:  # before any message, which another release may not be able to read
            raise FatalError(f"this host has Phalanx {__version__}, and the launcher {launchers_version}")
        asyncio.set_event_loop_policy(None)  # Ray installs uvloop, which forks where asyncio only executes
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._news: SimpleQueue[bytes] = SimpleQueue()
        self._child: ChildProcess
        self._host: str = ray.util.get_node_ip_address()
        # Bound but not listening, which keeps the port from others and lets the shard take it.
        self._reservation = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((self._host, 0))

    def describe(self) -> bytes:
        context, address = ray.get_runtime_context(), host_and_port(self._host, self._reservation.getsockname()[1])
        return encode(ActorInfo(address, context.get_node_id(), context.get_accelerator_ids()["GPU"]))

    def start(self, name: str, start_line: bytes, visible_gpus: str) -> int:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
        reading, writing = os.pipe()
        self._child = self._run(ChildProcess.start(name, start_line, output=writing))
        os.close(writing)
        threading.Thread(target=self._relay, args=(reading,), daemon=True).start()
        self._loop.call_soon_threadsafe(self._child.down.add_done_callback, self._report)
        return self._child.pid

    def wait_for_news(self) -> list[bytes]:
        news = [self._news.get()]
        return news + [self._news.get() for _ in range(self._news.qsize())]

    def ping(self) -> None:
        pass

    def stacks(self) -> str:
        return self._run(self._child.stacks())

    def stop(self) -> None:
        self._run(self._child.stop())

    def kill(self) -> None:
        self._run(self._child.kill())

    def _run(self, job: Coroutine[None, None, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(job, self._loop).result()

    def _relay(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as output:
            for line in output:
                self._news.put(encode(_LogLine(line)))

    def _report(self, down: "asyncio.Future[str | None]") -> None:
        child = self._child
        self._news.put(encode(_ShardDown(down.result(), child.has_reported, child.is_frozen, child.fallback)))


class RemoteShard:
    """The launcher's end. Nothing but `describe` and `start` waits for long on a host that has gone silent."""

    def __init__(self, name: str, actor: Any, on_silence: Callable[[], None]) -> None:
        self.name = name
        self.down: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.has_reported = self.is_frozen = False
        self.fallback = ""
        self._actor, self._on_silence = actor, on_silence
        self._is_reachable = True
        self._listening: asyncio.Task[None] | None = None

    async def describe(self) -> ActorInfo | None:
        """None if the actor could not be started."""
        line = await self._result(self._actor.describe.remote())
        return decode(line, ActorInfo) if line else None

    async def start(self, message: StartShard, visible_gpus: str) -> None:
        if pid := await self._result(self._actor.start.remote(self.name, encode(message), visible_gpus)):
            logger.info(
                f"started {self.name}", extra={"pid": pid, "address": message.options.addresses[message.options.rank]}
            )
            self._listening = asyncio.create_task(self._listen())

    async def stacks(self) -> str:
        return await self._ask("stacks") or ""

    async def stop(self) -> None:
        await self._ask("stop")
        await self.kill()

    async def kill(self) -> None:
        """Waits for the process to be gone, since the next one may need its memory."""
        await self._ask("kill")
        self._is_reachable = False
        if self._listening is not None:
            self._listening.cancel()

    async def _listen(self) -> None:
        while news := await self._result(self._actor.wait_for_news.remote()):
            for line in news:
                match decode(line, _LogLine | _ShardDown):
                    case _LogLine(text):
                        sys.stderr.write(text)
                    case _ShardDown() as down:
                        self._go_down(down)

    async def _ask(self, method: str) -> Any:
        """Waits for as long as the host answers pings. Ray itself takes much longer to call a host dead."""
        if self._listening is None or not self._is_reachable:
            return None
        answer = asyncio.create_task(self._result(getattr(self._actor, method).remote()))
        while self._is_reachable:
            if not await first_of(
                [answer, asyncio.create_task(self._result(self._actor.ping.remote()))], _ANSWER_SECONDS
            ):
                self._note_silence()
            elif await first_of([answer], _ANSWER_SECONDS):
                return answer.result()
        return None

    async def _result(self, call: Any) -> Any:
        """None if it failed, which is then the end of this shard."""
        try:
            return await call
        except RayError as error:
            if isinstance(error, ray.exceptions.ActorUnavailableError):
                self._note_silence()
            self._is_reachable = False
            is_ours = isinstance(error, RayActorError) and error.actor_init_failed
            reason = str(error).strip().splitlines()[-1].strip()
            what = "could not be started" if is_ours else "was lost"
            self._go_down(_ShardDown(f"{self.name} {what}: {reason}", is_ours))
            return None

    def _note_silence(self) -> None:
        if self._is_reachable:
            self._is_reachable = False
            self._on_silence()

    def _go_down(self, down: _ShardDown) -> None:
        if not self.down.done():
            self.has_reported, self.is_frozen, self.fallback = down.has_reported, down.is_frozen, down.fallback
            self.down.set_result(down.cause)
