"""A server keeps to the model that it started with, through whatever is restarted."""

import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from phalanx import Client
from tests.support.servers import Server, answer_of, is_gone, wait_until

pytestmark = pytest.mark.models

# Loaded into every process of a server. As on a host whose files the launcher cannot see.
BLIND = """
import sys

if "serve" in sys.orig_argv:
    from phalanx_launcher.supervision import pinned_files

    pinned_files.shard_files = lambda options: []
"""


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def retrain(model):
    weights = {name: 1.5 * tensor for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "new")
    (model / "new").replace(model / "model.safetensors")


def kill(server, *names):
    for name in names:
        os.kill(server.records(f"^started {name}$")[-1]["pid"], signal.SIGKILL)


def answer(server):
    with Client(server.address) as client:
        return answer_of(client.generate("hi", max_new_tokens=8))


def test_new_weights_are_noticed_before_a_roll_and_after_any_crash(model, tiny_llama):
    with Server("--model-id", model) as server:
        expected = answer(server)
        retrain(model)
        server.popen.send_signal(signal.SIGHUP)
        refusal = server.wait_for("^the rolling restart ends: the model's files have changed")
        assert f"{model}/model.safetensors" in refusal["message"]
        assert not is_gone(server.pid_of("shard 0")) and answer(server) == expected

        (model / "generation_config.json").write_text("{}")
        kill(server, "router", "shard 0")
        server.wait_for("cannot start the shards: the model's files have changed")
        assert len(server.records("^started shard")) == 1
        shutil.copy(tiny_llama / "model.safetensors", model)
        wait_until(lambda: len(server.records("^ready$")) == 2, seconds=200)
        assert answer(server) == expected
        assert server.records("^the new router reads files that have changed .*generation_config.json$")

        (model / "tokenizer.json").write_text("{}")
        kill(server, "router")
        assert server.wait() == 1
        assert server.errors[-1].startswith("cannot restart the router: the model's files have changed")


def test_a_new_router_holds_new_shards_to_the_first_logprobs(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BLIND)
    with Server("--model-id", model, "--max-restarts", 1, environment={"PYTHONPATH": str(tmp_path)}) as server:
        retrain(model)
        kill(server, "router", "shard 0")
        assert server.wait(200) == 1
        assert "away from those at start" in server.errors[-1] and len(server.records("^ready$")) == 1
