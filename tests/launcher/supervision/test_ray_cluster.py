"""Ray is never started here: see tests/cluster."""

import os
import signal
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

from phalanx.internal.errors import FatalError
from phalanx_launcher.supervision import ray_cluster


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "ray", pretended := Mock())
    return pretended


@pytest.mark.parametrize("address", ["local", "ray://head:10001", "head", ":6379", "head:port", "head:99999"])
def test_an_address_that_is_not_a_heads_is_refused(ray, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    for given in (address, "auto"):
        with pytest.raises(FatalError, match=f"must be auto or the head's HOST:PORT, and {address} is neither"):
            ray_cluster.connect(given)
    ray.init.assert_not_called()


def test_a_cluster_that_is_not_there_is_named(ray):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(FatalError, match=f"cannot reach a Ray cluster at {address}.*refused"):
            ray_cluster.connect(address)


def test_the_extra_is_named(ray, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(FatalError, match=r"needs Ray.*\[ray\]"):
        ray_cluster.connect("auto")


def test_the_device_follows_the_cluster_and_not_this_host(ray):
    ray.cluster_resources.side_effect = [{"CPU": 8.0}, {"CPU": 8.0, "GPU": 4.0}]
    assert [ray_cluster.place_shards("auto", count, 2) for count in (None, 8)] == [("cpu", 1), ("cuda", 8)]


def test_ray_is_not_to_copy_the_working_directory(ray, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # it reads this as it is imported
    with pytest.raises(FatalError):
        ray_cluster.connect("auto")
    assert os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


def test_only_an_unbroken_silence_of_the_head_ends_the_server(monkeypatch, caplog):
    now = []
    monkeypatch.setattr("os.environ", {"RAY_gcs_rpc_server_reconnect_timeout_s": "2"})
    monkeypatch.setattr("os._exit", sys.exit)
    monkeypatch.setattr(ray_cluster, "time", Mock(sleep=now.append, monotonic=lambda: len(now)))
    silent = [FatalError("no answer")] * 3
    monkeypatch.setattr(ray_cluster, "_knock", Mock(side_effect=[*silent, None, *silent, silent[0]]))
    with pytest.raises(SystemExit, match="1"):
        ray_cluster._leave_with_head("head:6379")
    assert len(now) == 8 and [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "ERROR"]


def test_a_suspension_of_the_launcher_is_not_the_heads_silence(monkeypatch):
    clock = iter(range(0, 10**6, 3600))
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("os._exit", sys.exit)
    monkeypatch.setattr(ray_cluster, "time", Mock(monotonic=lambda: next(clock)))
    monkeypatch.setattr(ray_cluster, "_knock", Mock(side_effect=[FatalError(), FatalError(), None, EOFError]))
    with pytest.raises(EOFError):
        ray_cluster._leave_with_head("head:6379")


HEAD = """
import concurrent.futures, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor())
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
server.wait_for_termination()
"""


def test_a_frozen_head_is_silent_though_it_takes_connections(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", HEAD], stdout=subprocess.PIPE) as head:
        try:
            ray_cluster._knock(address := f"127.0.0.1:{int(head.stdout.readline())}")
            head.send_signal(signal.SIGSTOP)
            os.waitpid(head.pid, os.WUNTRACED)
            monkeypatch.setattr(ray_cluster, "_CONNECT_SECONDS", 0.2)
            with pytest.raises(FatalError, match="takes connections, but has not answered"):
                ray_cluster._knock(address)
        finally:
            head.kill()


def test_rays_refusal_is_given_without_its_traceback(ray, monkeypatch):
    monkeypatch.setattr(ray_cluster, "logging", Mock())
    ray.init.side_effect = RuntimeError("No GCS: Traceback (most recent call last):\n  File ...\nRpcError: timed out\n")
    with pytest.raises(FatalError, match=r"at auto \(--ray-address\): RpcError: timed out$"):
        ray_cluster.connect("auto")
