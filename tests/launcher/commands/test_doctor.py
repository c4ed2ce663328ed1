import json
import re
import shutil
import subprocess
import sys

import pytest

from phalanx_launcher.commands import cli
from phalanx_shard.loader.memory_estimate import cache_tokens
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform import diagnosis
from phalanx_shard.platform.resources import Resources
from tests.support.in_process import LLAMA_3_8B, load

# The command, in a process where importing torch would fail.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from phalanx_launcher.commands.cli import main; main()"


def doctor(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, "doctor", "--device", "cpu", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, {line[:12].strip(): line[12:] for line in done.stdout.splitlines()}


def test_a_model_is_judged_and_checked_from_its_config_alone(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    status, report = doctor(tmp_path, "-tp", 2, "--port", 1, "--api-key", "key", "--max-input-length", 9)
    assert (status, {"Driver", "torch", "NCCL", "/dev/shm"} - set(report)) == (0, set())
    assert report["2 shards"].startswith("fits")
    assert report["Self-check"].startswith("passed: the tuned kernels")


def test_a_model_that_cannot_fit_is_a_problem(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | {"intermediate_size": 10**9, "num_hidden_layers": 1}))
    status, report = doctor("--model-id", tmp_path)
    assert status == 1
    assert report["1 shard"].startswith("PROBLEM: the model does not fit: shard 0 needs about")


def test_it_takes_all_that_serve_does():
    flags = {name: [each.opts for each in cli.main.commands[name].params] for name in ("serve", "doctor")}
    assert flags["doctor"] == flags["serve"]


@pytest.mark.parametrize("settings", [{}, {"num_replicas": 2}, {"max_batch_total_tokens": 1000}])
def test_it_reports_the_cache_that_a_shard_then_has(tiny_llama, monkeypatch, settings):
    monkeypatch.setattr(Resources, "free_bytes", lambda _: 1 << 30)
    settings = {"device": "cpu", "kernels": "reference", **settings}
    findings = {
        each.topic: each.text for each in diagnosis.examine_model(ShardOptions(model_path=tiny_llama, **settings))
    }
    reported = int(re.search(r"([\d,]+) tokens", findings["1 shard"])[1].replace(",", ""))
    assert reported == pytest.approx(cache_tokens(load(tiny_llama, **settings).info.num_blocks), rel=0.01)


@pytest.mark.models
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [(["--max-total-tokens", 9, "--max-input-length", 9], "leaves no room"), (["--tls-cert", "a"], "TLS needs both")],
)
def test_what_serve_would_refuse_is_a_problem(tiny_llama, arguments, problem):
    status, report = doctor(tiny_llama, *arguments)
    assert status == 1 and problem in report["Start"]
