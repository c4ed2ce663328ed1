"""Two replicas of a real model, under the installed command."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import pytest

from phalanx import Client
from tests.support.checkpoints import write_llama
from tests.support.servers import Server, answer_of, is_gone, wait_until

STREAMS = 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("replicas"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def server(model):
    with Server("--model-id", model, "--num-replicas", 2, "--max-restarts", 1) as server:
        yield server


def read(server, seed):
    """The answer, and the longest wait for a part of it."""
    answer, times = [], [time.monotonic()]
    options = {"ignore_eos": True, "temperature": 1, "seed": seed, "repetition_penalty": 1.1}
    options["max_new_tokens"] = 300 + 77 * seed  # so that they are not all between two requests at once
    for reply in server.client.generate_stream(f"hello {seed}", **options):
        answer += answer_of(reply)
        times.append(time.monotonic())
    return answer, max(later - earlier for earlier, later in pairwise(times))


@contextmanager
def streams_that_stay_the_same(server):
    """Yields a list that gets each reply's longest pause."""
    expected, pauses, is_over = [read(server, seed)[0] for seed in range(STREAMS)], [], threading.Event()

    def repeat(seed):
        while not is_over.is_set():
            answer, pause = read(server, seed)
            assert answer == expected[seed]
            pauses.append(pause)

    with ThreadPoolExecutor(STREAMS) as pool:
        readers = [pool.submit(repeat, seed) for seed in range(STREAMS)]
        try:
            wait_until(lambda: all(server.metric("phalanx_replica_sequences", replica=each) > 1 for each in "01"))
            yield pauses
        finally:
            is_over.set()
        for reader in readers:
            reader.result()


def latest_pid(server, replica):
    return server.records(f"^started shard 0 of replica {replica}$")[-1]["pid"]


def test_a_killed_replicas_streams_go_on_in_the_other_at_once(server):
    with streams_that_stay_the_same(server) as pauses:
        os.kill(latest_pid(server, 1), signal.SIGKILL)
        server.wait_for("^restarting the shards of replica 1: shard 0 of replica 1 was killed")
        assert server.is_healthy()
    assert server.metric("phalanx_replays_total") > 0
    assert max(pauses) < 2
    server.wait_for("^recovered$")


def test_sighup_restarts_one_at_a_time_and_fails_nothing(server):
    wait_until(lambda: server.metric("phalanx_replica_up") == 2)
    old, seen = [latest_pid(server, replica) for replica in range(2)], len(server.records())
    with streams_that_stay_the_same(server):
        for pid in (server.popen.pid, server.pid_of("router"), *old):  # as service managers do
            os.kill(pid, signal.SIGHUP)
        server.wait_for("^restarted every replica$")
    assert all(map(is_gone, old))
    records = server.records()[seen:]
    turns = [record["message"][:10] for record in records if record["message"].startswith(("restarting", "loaded"))]
    assert turns == ["restarting", "loaded Lla"] * 2
    assert {record["level"] for record in records} == {"INFO"}


def test_a_replica_that_cannot_come_back_takes_nothing_else_down(server, model):
    expected, survivor = read(server, 0)[0], latest_pid(server, 1)
    (model / "model.safetensors").unlink()
    os.kill(latest_pid(server, 0), signal.SIGKILL)
    server.wait_for("files have changed.* the shards of replica 0 will be tried again in 600 s")
    server.popen.send_signal(signal.SIGHUP)
    server.wait_for("^the rolling restart ends: the model's files have changed")

    os.kill(server.pid_of("router"), signal.SIGKILL)
    wait_until(lambda: len(server.records("^ready$")) == 2 and server.is_healthy())
    with Client(server.address) as server.client:
        assert read(server, 0)[0] == expected
    assert latest_pid(server, 1) == survivor
