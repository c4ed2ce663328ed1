import os
import signal
import time

import pytest

from phalanx import Client, PhalanxError
from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.download import locate
from phalanx_launcher.supervision.restarts import RestartBudget
from tests.support.servers import FREE_PORTS, Process, Server, answer_of, is_gone, wait_until

# Loaded into every process of a server. A shard that finds the file named for its pid hangs in its next step, and
# rank 1 runs out of memory on any prompt that starts with three sixes. The router hangs on SIGUSR2.
FAULTS = """
import os, sys, threading

if "shard" in sys.orig_argv:
    import torch
    from phalanx_shard.execution.model_runner import ModelRunner

    def hang(runner, step, healthy=ModelRunner.launch):
        if os.path.exists(f"{os.path.dirname(__file__)}/{os.getpid()}"):
            threading.Event().wait()
        if runner.group.rank == 1 and any(each.token_ids[:3] == [6, 6, 6] for each in step.admitted):
            torch.empty(1 << 60, dtype=torch.uint8)
        return healthy(runner, step)

    ModelRunner.launch = hang

if "router" in sys.orig_argv:
    import signal

    signal.signal(signal.SIGUSR2, lambda *_: threading.Event().wait())  # in its event loop
"""


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}


def test_the_budget_backs_off_and_covers_a_window():
    budget = RestartBudget(max_restarts=4, window_seconds=100)
    assert [budget.spend("a", now) for now in (0, 1, 2)] == [0, 0.25, 0.5]
    budget.note_ready()
    assert budget.spend("a", 50) == 0
    with pytest.raises(FatalError, match="shard 1 died; giving up after 4 restarts within 100 s"):
        budget.spend("shard 1 died", 99)
    assert budget.spend("a", 100) == 0.25
    budget.refund(2)
    assert [budget.spend("a", 100) for _ in range(2)] == [0.5, 1]


def test_a_shard_that_dies_at_every_start_uses_up_the_budget(tiny_llama):
    with Process("serve", *FREE_PORTS, "--model-id", tiny_llama, "--num-shard", 2, "--max-restarts", 3) as launcher:
        for index in range(4):
            [started] = wait_until(lambda: launcher.records("^started shard 1$")[index:])  # noqa: B023
            os.kill(started["pid"], signal.SIGKILL)
        assert launcher.wait() == 1
        assert launcher.errors[-1].startswith("shard 1 was killed by signal 9")
        assert launcher.errors[-1].endswith("giving up after 3 restarts within 600 s (--max-restarts)")
        assert all(is_gone(record["pid"]) for record in launcher.records("^started"))


def test_a_dead_router_a_hung_shard_and_then_the_end_of_the_budget(endless, faulty, tmp_path):
    with Server(*endless, "--max-restarts", 1, "--step-timeout", 3, environment=faulty) as server:
        expected = answer_of(server.client.generate("hi", max_new_tokens=400, ignore_eos=True))

        os.kill(server.pid_of("router"), signal.SIGKILL)
        [_, again] = wait_until(lambda: len(ready := server.records("^ready$")) == 2 and ready)
        assert all(again[name] == server.ports[name] for name in ("port", "grpc_port", "prometheus_port"))
        assert len(server.records("^loaded ")) == 2
        assert server.metric("phalanx_restarts_total", process="router") == 1

        with Client(server.address) as client:
            (tmp_path / str(server.pid_of("shard 1"))).touch()
            assert answer_of(client.generate("hi", max_new_tokens=400, ignore_eos=True)) == expected
            assert server.records("^restarting the shards: no answer from shard")
            assert "in hang" in server.wait_for("^stacks of shard 1")["message"]
            assert "in launch" in server.wait_for("^stacks of shard 0")["message"]

            stream = client.generate_stream("hi", ignore_eos=True)
            next(stream)
            os.kill(server.records("^started shard 0$")[-1]["pid"], signal.SIGKILL)
            with pytest.raises(PhalanxError, match=r"UNAVAILABLE: shard 0 was killed .* giving up after 1 restart "):
                list(stream)
        assert server.wait() == 1
        assert all(is_gone(record["pid"]) for record in server.records("^started"))


@pytest.mark.models
def test_a_request_that_exhausts_one_ranks_memory_fails_alone_and_costs_no_restarts(endless, faulty):
    with Server(*endless, "--max-restarts", 4, environment=faulty) as server:
        options = {"ignore_eos": True, "temperature": 1, "seed": 1}
        expected = answer_of(server.client.generate("hi", max_new_tokens=1000, **options))
        stream = server.client.generate_stream("hi", **options)
        answer = answer_of(next(stream))
        with pytest.raises(PhalanxError, match=r"INTERNAL: this request crashed the shards \d times"):
            server.client.generate([6, 6, 6])
        while len(answer) < len(expected):
            answer += answer_of(next(stream))
        stream.close()
        assert answer[: len(expected)] == expected
        assert server.records("^restarting the shards: shard 1 failed: .*allocate memory")
        assert server.metric("phalanx_poisonous_requests_total") == 1

        wait_until(server.is_healthy)
        os.kill(server.records("^started shard 1$")[-1]["pid"], signal.SIGSTOP)  # with nothing running
        server.wait_for("^restarting the shards: shard 1 was stopped")
        assert not server.is_healthy()


@pytest.mark.models
def test_a_hung_router_is_replaced_and_a_suspended_one_is_not(endless, faulty):
    with Server(*endless, "--router-timeout", 3, "--step-timeout", 5, environment=faulty) as server:
        stream = server.client.generate_stream("hi", max_new_tokens=1000, ignore_eos=True)
        next(stream)
        pids = [server.popen.pid, *(record["pid"] for record in server.records("^started"))]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(6)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        assert list(stream)[-1].summary.usage.output_tokens == 1000
        assert not server.records("^restarting")

        os.kill(server.pid_of("router"), signal.SIGUSR2)
        server.wait_for(r"^restarting the router: router has hung for 3 s \(--router-timeout\)")
        assert "sitecustomize.py" in server.wait_for("^stacks of router")["message"]
        wait_until(lambda: len(server.records("^ready$")) == 2 and server.is_healthy())
        assert len(server.records("^started shard")) == 2


def test_restarts_keep_to_the_directory_that_a_link_named_at_first(tiny_llama, tmp_path):
    (link := tmp_path / "current").symlink_to(tiny_llama)
    assert locate(str(link)).directory == tiny_llama.resolve()
