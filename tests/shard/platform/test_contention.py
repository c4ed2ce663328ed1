"""Which threads take part, and on which core the first one runs, when other processes are busy on some cores."""

import os
import threading
from collections import Counter

import pytest

from phalanx_shard.platform.contention import CorePlanner, read_schedstat
from phalanx_shard.platform.resources import Cores


class Host:
    """Each step lasts 0.1 s, of which a thread waits for the share that `load` has for its core."""

    def __init__(self, monkeypatch, pinned):
        self.load, self.cores, self.now, self.totals, self.pinned = {}, {pinned[0]}, 1.0, {}, pinned
        self.idle = Counter()
        self.planner = CorePlanner(
            Cores(len(pinned), pinned),
            lambda id_: self.totals.get(id_, (0, 0)),
            lambda core: self.idle[core],
            lambda: self.now,
        )
        self.planner.helper_ids = {thread: -thread for thread in range(1, len(pinned))}
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: self.cores)
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: setattr(self, "cores", cores))

    def run(self, steps):
        """Returns the cores that each step ran on."""
        used = []
        for _ in range(steps):
            placed = {-thread: self.pinned[thread] for thread in self.planner.helpers()}
            placed = {threading.get_native_id(): min(self.cores), **placed}
            for thread_id, core in placed.items():
                (ran, waited), share = self.totals.get(thread_id, (0, 0)), self.load.get(core, 0)
                self.totals[thread_id] = (ran + round(1e8 * (1 - share)), waited + round(1e8 * share))
            self.idle.update(dict.fromkeys({*self.pinned} - {*placed.values(), *self.load}, 0.1))
            self.now += 0.1
            used.append(list(placed.values()))
        return used


class Neighbour:
    def __init__(self, is_sharing):
        self.is_sharing, self.is_visited = is_sharing, False

    def core_to_share(self):
        return None if self.is_sharing or self.is_visited else 9

    def set_sharing(self, is_sharing):
        self.is_visited = is_sharing


@pytest.mark.parametrize(
    ("load", "cores"), [({4: 0.5}, [5]), ({5: 0.5}, [4]), ({4: 0.3, 5: 0.3}, [4, 5]), ({4: 0.5, 5: 0.5}, [4])]
)
def test_a_busy_core_is_left_and_taken_again_once_it_is_free(monkeypatch, load, cores):
    host = Host(monkeypatch, (4, 5))
    host.load = load
    assert host.run(100).count(cores) > 90
    host.load = {}
    assert host.run(40)[-1] == [4, 5]


@pytest.mark.parametrize(("has_a_guest", "core"), [(False, 9), (True, 4)])
def test_a_rank_with_no_free_core_shares_another_ranks_unless_that_one_shares_its(monkeypatch, has_a_guest, core):
    host = Host(monkeypatch, (4,))
    host.planner.other_ranks, host.load = Neighbour(has_a_guest), {4: 0.5, 9: 0.5}
    assert host.run(100).count([core]) > 90
    host.load = {}
    assert (host.run(40)[-1], host.planner.other_ranks.is_visited) == ([4], False)


def test_with_no_free_core_one_thread_is_left_to_linux(monkeypatch):
    host = Host(monkeypatch, (4, 5))
    host.load = {4: 0.5, 5: 0.5}
    host.run(20)
    assert (host.cores, host.planner.helpers()) == ({4, 5}, [])


def test_the_kernel_counts_a_threads_time():
    assert read_schedstat(threading.get_native_id())[0] > 0
    assert read_schedstat(0) == (0, 0)
