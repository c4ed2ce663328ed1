"""The order in which the launcher restarts replicas, with shards and a router that are only pretended."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from phalanx_launcher.supervision.replica_supervisor import ReplicaSupervisor
from tests.support.fake_shard import eventually


class Cluster:
    """The placement, and a router that lets go of shards at once and finds all but the broken ones sound."""

    def __init__(self):
        self.groups = ReplicaSupervisor({"num_replicas": 2, "max_restarts": 1, "restart_window": 600}, self, self.hear)
        self.groups.has_served = True
        self.starts, self.shards, self.broken = [], {}, set()
        self.has_room = asyncio.Event()
        self.has_room.set()

    async def start(self, replica):
        self.starts.append(replica)
        await self.has_room.wait()
        self.shards[replica] = SimpleNamespace(
            down=asyncio.Future(), has_reported=False, is_frozen=False, kill=AsyncMock()
        )
        if replica in self.broken:
            self.shards[replica].down.set_result("broken")
        return [self.shards[replica]], "address"

    def hear(self, message):
        replica, state = message["replica"], message["group"]
        if state["address"] is None or replica not in self.broken:
            answer = {"replica": replica, "up" if state["address"] else "replace": state["generation"], "cause": ""}
            asyncio.get_running_loop().call_soon(self.groups.hear_router, answer)


@pytest.fixture
async def cluster(caplog):
    caplog.set_level("INFO")
    cluster = Cluster()
    jobs = cluster.groups.jobs()
    await eventually(lambda: len(cluster.shards) == 2)
    cluster.starts.clear()
    yield cluster
    for job in jobs:
        job.cancel()


async def test_only_restarts_after_a_failure_are_counted(cluster, caplog):
    cluster.shards[1].down.set_result("killed")
    await eventually(lambda: cluster.starts == [1])
    cluster.groups.restart_in_turn()
    await eventually(lambda: "restarted every replica" in caplog.text)
    assert [(state["generation"], state["failures"]) for state in cluster.groups.states] == [(1, 0), (2, 1)]


async def test_sighup_spares_the_last_good_replica_while_the_other_is_failing(cluster, caplog):
    cluster.has_room.clear()
    cluster.broken = {0, 1}
    cluster.shards[1].down.set_result("killed")
    await eventually(lambda: cluster.starts == [1])
    cluster.groups.restart_in_turn()
    cluster.has_room.set()
    await eventually(lambda: "did not come back" in caplog.text or 0 in cluster.starts)
    assert cluster.starts == [1, 1]


async def test_draining_ends_a_round_of_restarts(cluster):
    cluster.has_room.clear()
    cluster.groups.restart_in_turn()
    await eventually(lambda: cluster.starts == [0])
    cluster.groups.is_draining = True
    cluster.groups.restart_in_turn()
    cluster.has_room.set()
    await eventually(lambda: not cluster.groups._is_roll_wanted.is_set())
    await asyncio.sleep(0.01)
    assert cluster.starts == [0]
