"""Noticing a child that is still there but of no use: stopped by a signal, or hung.

Both count their own ticks, so a pause of the whole server is not held against the child.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from phalanx.internal.tasks import first_of

_TICK_SECONDS = 1.0


async def until_stopped(pid: int) -> None:
    """A stopped process would otherwise be noticed only after --step-timeout, or never while idle or loading."""
    process, was_stopped = psutil.Process(pid), False
    while True:
        started = time.monotonic()
        await asyncio.sleep(_TICK_SECONDS)
        has_overslept = time.monotonic() - started > 2 * _TICK_SECONDS  # so it may just not have been woken yet
        is_stopped = process.status() == psutil.STATUS_STOPPED
        if is_stopped and was_stopped and not has_overslept:
            return
        was_stopped = is_stopped


async def until_hung(pid: int, ping: Callable[[], asyncio.Future[None]], timeout_seconds: float) -> None:
    """Returns once a ping has had no answer for so long, not counting the time that the process waited for a core."""
    process = psutil.Process(pid)
    await ping()  # it cannot answer before it has started
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        answer, silent_seconds, busy_seconds = ping(), 0.0, _busy_seconds(process)
        while not await first_of([answer], _TICK_SECONDS):
            before, busy_seconds = busy_seconds, _busy_seconds(process)
            silent_seconds += min(busy_seconds - before, _TICK_SECONDS) if _wants_core(process) else _TICK_SECONDS
            if silent_seconds >= timeout_seconds:
                return


def _busy_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def _wants_core(process: psutil.Process) -> bool:
    """Any thread, since the event loop's sleeps while another has the GIL."""
    for thread in process.threads():
        with suppress(psutil.Error):
            if psutil.Process(thread.id).status() == psutil.STATUS_RUNNING:
                return True
    return False
