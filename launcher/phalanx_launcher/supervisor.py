"""Starting the router and its shards, and stopping them all when one of them ends or a signal comes."""

import asyncio
import json
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from phalanx.internal.errors import FatalError
from phalanx_launcher.settings import Values

logger = logging.getLogger(__name__)

# For the router to give its requests their errors, and for any child to flush its spans.
_GRACE_SECONDS = 4.0


@dataclass(eq=False)
class Worker:
    """A child process. `processes` describes its end of the lifeline."""

    name: str
    process: asyncio.subprocess.Process
    lifeline: socket.socket
    ended: asyncio.Task[int]
    was_stopped: bool = False

    @staticmethod
    async def start(name: str, values: Values) -> "Worker":
        ours, theirs = socket.socketpair()
        with theirs:
            # In a process group of its own, so that Ctrl-C reaches only the launcher, which stops things in order.
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",
                "-m",
                "phalanx_launcher.processes",
                *name.split(),
                stdin=theirs.fileno(),
                process_group=0,
            )
        ours.sendall(json.dumps(values).encode() + b"\n")
        logger.info(f"started {name}", extra={"pid": process.pid})
        return Worker(name, process, ours, asyncio.create_task(process.wait()))

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def stop(self) -> None:
        self.was_stopped = not self.ended.done()
        self.lifeline.shutdown(socket.SHUT_WR)
        await asyncio.wait([self.ended], timeout=_GRACE_SECONDS)
        self.signal(signal.SIGKILL)
        await self.ended

    def failure(self) -> str | None:
        with suppress(OSError):
            if report := self.lifeline.recv(1 << 16, socket.MSG_DONTWAIT):
                return f"{self.name} failed: {report.decode(errors='replace')}"
        status = self.ended.result()
        # SIGTERM can reach a child that is too young to handle it.
        if self.was_stopped or status in (0, -signal.SIGTERM):
            return None
        if status > 0:
            return f"{self.name} exited with status {status}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"{self.name} was killed by {signal.Signals(-status).name}{hint}"


async def supervise(router_values: Values, shard_values: Sequence[Values]) -> None:
    """Returns after an orderly stop, and raises FatalError with the first cause after any other."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    shards = [await Worker.start(f"shard {values['rank']}", values) for values in shard_values]
    router = await Worker.start("router", router_values)
    workers = [*shards, router]

    if await _wait(workers, signals, timeout_seconds=None):
        logger.info("stopping; a second signal skips the draining")
        router.signal(signal.SIGTERM)
        await _wait(workers, signals, router_values["graceful_termination_timeout"] + _GRACE_SECONDS)
    dead_shards = [shard for shard in shards if shard.ended.done()]
    if dead_shards:
        router.signal(signal.SIGTERM)  # one that has yet to meet its shards would wait for ever
        await asyncio.wait([router.ended], timeout=_GRACE_SECONDS)
    await asyncio.gather(*(worker.stop() for worker in workers))

    # One death brings others, and the first shard to go knows best why.
    for worker in [*dead_shards, *workers]:
        if failure := worker.failure():
            raise FatalError(failure)
    if dead_shards:
        raise FatalError(f"{dead_shards[0].name} was stopped from outside")


async def _wait(workers: Sequence[Worker], signals: asyncio.Queue[None], timeout_seconds: float | None) -> bool:
    """Wait for a worker to end or a signal to come, and say whether a signal came."""
    signalled = asyncio.create_task(signals.get())
    events: list[asyncio.Task[object]] = [signalled, *(worker.ended for worker in workers)]
    await asyncio.wait(events, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
    return not signalled.cancel()
