"""What counts as a hung process, with real ones that never answer."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from phalanx_launcher.supervision import watchdogs


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(watchdogs, "_TICK_SECONDS", 0.01)


@contextmanager
def running(code):
    with subprocess.Popen([sys.executable, "-S", "-c", f"print(flush=True)\n{code}"], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            yield child
        finally:
            child.kill()


class Pings(list):
    """Only the first is answered."""

    def __call__(self):
        self.append(asyncio.Future())
        if len(self) == 1:
            self[0].set_result(None)
        return self[-1]


@pytest.mark.parametrize("code", ["import time; time.sleep(600)", "while True: pass"])
async def test_a_process_that_sleeps_or_spins_is_hung_and_gets_one_ping_at_a_time(code):
    with running(code) as child:
        await asyncio.wait_for(watchdogs.until_hung(child.pid, pings := Pings(), 0.05), 60)
    assert len(pings) == 2


async def test_waiting_for_a_core_is_not_hanging():
    with running("while True: pass") as starved, running("while True: pass") as neighbour:
        for child in (starved, neighbour):
            os.sched_setaffinity(child.pid, [min(os.sched_getaffinity(0))])
        psutil.Process(starved.pid).nice(19)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(watchdogs.until_hung(starved.pid, Pings(), 0.2), 0.6)


async def test_a_pause_of_the_launcher_too_is_not_hanging():
    with running("import time; time.sleep(600)") as child:
        watchdog = asyncio.create_task(watchdogs.until_hung(child.pid, pings := Pings(), 0.3))
        while len(pings) < 2:
            await asyncio.sleep(0.001)
        time.sleep(0.4)
        await asyncio.sleep(0.02)
        assert not watchdog.done()
        await watchdog
