"""What can be shown of the Triton kernels without a GPU. Each part needs a process of its own, and all run at once."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import run

import pytest
import torch

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
# What one program may have on an A100 and on an H100.
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it runs at full size")


@pytest.fixture(scope="module")
def output_of():
    targets = [] if torch.cuda.is_available() else ["test-gpu", "bench-gpu"]
    make = ["make", "--silent", f"PYTHON={sys.executable}", "ARGS="]  # or it would inherit those of `make test`
    commands = {target: [*make, target] for target in targets}
    commands |= {chip: [sys.executable, "-m", "tests.support.triton_variants", str(chip)] for chip in SHARED_BYTES}
    with ThreadPoolExecutor(len(commands)) as pool:
        runs = {
            name: pool.submit(run, each, cwd=ROOT, capture_output=True, text=True) for name, each in commands.items()
        }

        def output_of(name):
            done = runs[name].result()
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        yield output_of


@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_every_kernel_compiles_within_the_chips_shared_memory(output_of, chip):
    variants = [json.loads(line) for line in output_of(chip).splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "shard/phalanx_shard/kernels/cuda").glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.MULTILINE))
    untyped = {"_sample", "_logprobs", "_group_rows"}  # they take float32 logits or integers whatever the model's type
    for dtype in ("torch.bfloat16", "torch.float16"):
        assert {each["kernel"] for each in variants if each["dtype"] == dtype} | untyped == launched
    assert {each["kernel"] for each in variants} == launched
    assert [each for each in variants if each["shared_bytes"] > SHARED_BYTES[chip] or each["tf32"]] == []


@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_no_step_compiles_after_warm_up(output_of, chip):
    assert {json.loads(line)["phase"] for line in output_of(chip).splitlines()} == {"warm-up"}


@WITHOUT_GPU
def test_interpreted_kernels_and_whole_models_match_the_reference(output_of):
    output = output_of("test-gpu")
    assert re.search(r"test_kernels.py \.", output) and re.search(r"test_shard.py \.", output), output


@WITHOUT_GPU
def test_the_benchmark_runs_at_toy_size(output_of):
    rows = re.findall(
        r"^\| (\w+), (\d+) .*\| [\d,]+ \| [\d.]+ \| \d+% \| \d+% \|$", output_of("bench-gpu"), re.MULTILINE
    )
    assert rows == [("Decode", "1"), ("Decode", "32"), ("Decode", "256"), ("Prefill", "2")]
