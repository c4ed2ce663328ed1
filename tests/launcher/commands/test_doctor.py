import json
import shutil
import subprocess
import sys

from tests.support.in_process import LLAMA_3_8B

# The command, in a process where importing torch would fail.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from phalanx_launcher.commands.cli import main; main()"


def doctor(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, "doctor", "--device", "cpu", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, {line[:12].strip(): line[12:] for line in done.stdout.splitlines()}


def test_a_model_is_judged_and_checked_from_its_config_alone(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    status, report = doctor("--model-id", tmp_path, "--num-shard", 2)
    assert (status, {"Driver", "torch", "NCCL", "/dev/shm"} - set(report)) == (0, set())
    assert report["2 shards"].startswith("fits")
    assert report["Self-check"].startswith("passed: the tuned kernels")


def test_a_model_that_cannot_fit_is_a_problem(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | {"intermediate_size": 10**9, "num_hidden_layers": 1}))
    status, report = doctor("--model-id", tmp_path)
    assert status == 1
    assert report["1 shard"].startswith("PROBLEM: the model does not fit: shard 0 needs about")
