"""Keeps a rank's compute threads off the cores that another process is busy on.

Threads wait for each other after every kernel, and ranks after every layer. So a thread that has its core for half of
the time holds up all the others, which then get less done than they would without it. Results do not depend on which
threads take part.
"""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from phalanx_shard.platform.resources import Cores

_WINDOW_NANOSECONDS = 100_000_000  # of a thread's running and waiting, that a verdict rests on
_REVIEW_SECONDS = 0.05
_WATCH_SECONDS = 1.0  # an avoided core is taken again once it has been idle for half of this
_RETRY_SECONDS = 30.0  # or after this, since what keeps it busy may have a lower priority by now


class OtherRanks(Protocol):
    """Those that this rank waits for, on this host."""

    def core_to_share(self) -> int | None:
        """None while some rank is sharing one already: what looks like a neighbour may then be that rank."""

    def set_sharing(self, is_sharing: bool) -> None: ...


def read_schedstat(thread_id: int) -> tuple[int, int]:
    """Nanoseconds that the thread has run, and has waited for a core. Both stay 0 if the kernel does not count them."""
    try:
        ran, waited, _ = Path(f"/proc/self/task/{thread_id}/schedstat").read_bytes().split()
    except OSError:
        return 0, 0
    return int(ran), int(waited)


def read_idle_seconds(core: int) -> float:
    times = psutil.cpu_times(percpu=True)
    return float(times[core].idle) if core < len(times) else 0.0


class _Avoided(NamedTuple):
    since: float
    watched_since: float
    idle_seconds: float  # the core's total at that time


class CorePlanner:
    """Thread 0 is whichever calls `helpers`. It takes the first free core, and that core's helper sits out."""

    def __init__(
        self,
        cores: Cores,
        schedstat: Callable[[int], tuple[int, int]] = read_schedstat,
        idle_seconds: Callable[[int], float] = read_idle_seconds,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.other_ranks: OtherRanks | None = None
        self.helper_ids: dict[int, int] = {}  # the kernel's, by thread
        self._cores, self._schedstat, self._idle_seconds, self._clock = cores, schedstat, idle_seconds, clock
        # A thread that waits for this share of the time costs the others more than it adds.
        self._most_waiting = min(0.42, max(0.2, 1.5 / cores.count))
        self._helpers = list(range(1, cores.count))
        self.first_core = cores.pinned[0] if cores.pinned else -1
        self._own_cores = {self.first_core}  # of thread 0
        self._avoided: dict[int, _Avoided] = {}  # by core
        self._window_starts: dict[int, tuple[int, int]] = {}  # by thread id
        self._next_review = 0.0

    def helpers(self) -> list[int]:
        """The threads that are to take part in the next program."""
        if self._cores.pinned and (now := self._clock()) >= self._next_review:
            self._next_review = now + _REVIEW_SECONDS
            if os.sched_getaffinity(0) == self._own_cores:  # it is not while the model loads
                self._review(now)
        return self._helpers

    def _review(self, now: float) -> None:
        pinned, ranks = self._cores.pinned, self.other_ranks
        if ranks is not None and ranks.core_to_share() is None:
            self._window_starts = {}
        placed = {self.helper_ids.get(thread, 0): pinned[thread] for thread in self._helpers}
        if len(self._own_cores) == 1:
            placed[threading.get_native_id()] = min(self._own_cores)
        for thread_id, core in placed.items():
            if self._is_starved(thread_id):
                self._avoided.setdefault(core, _Avoided(now, now, self._idle_seconds(core)))
        free = [thread for thread, core in enumerate(pinned) if self._is_free(core, now)]
        cores = {pinned[free[0]]} if free else self._refuge()
        if ranks is not None:
            ranks.set_sharing(cores.isdisjoint(pinned))
        if (cores, free[1:]) != (self._own_cores, self._helpers):
            os.sched_setaffinity(0, cores)
            self._own_cores, self._helpers, self._window_starts = cores, free[1:], {}

    def _refuge(self) -> set[int]:
        """With no free core. Two servers that chose one of theirs would choose the same, so Linux chooses."""
        if self._own_cores.isdisjoint(self._cores.pinned):
            return self._own_cores
        shared = None if self.other_ranks is None else self.other_ranks.core_to_share()
        return set(self._cores.pinned) if shared is None else {shared}

    def _is_free(self, core: int, now: float) -> bool:
        if (avoided := self._avoided.get(core)) and now - avoided.watched_since >= _WATCH_SECONDS:
            idle_seconds = self._idle_seconds(core)
            self._avoided[core] = _Avoided(avoided.since, now, idle_seconds)
            was_idle = idle_seconds - avoided.idle_seconds > (now - avoided.watched_since) / 2
            # On a core that it could not leave, the first thread itself keeps it from being idle.
            if was_idle or now - avoided.since >= (_RETRY_SECONDS if {core} != self._own_cores else _WATCH_SECONDS):
                del self._avoided[core]
        return core not in self._avoided

    def _is_starved(self, thread_id: int) -> bool:
        totals = self._schedstat(thread_id)
        ran, waited = (
            end - start for start, end in zip(self._window_starts.setdefault(thread_id, totals), totals, strict=True)
        )
        if ran + waited < _WINDOW_NANOSECONDS:
            return False
        self._window_starts[thread_id] = totals
        return waited > self._most_waiting * (ran + waited)
