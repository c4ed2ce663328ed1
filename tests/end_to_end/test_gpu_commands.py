"""What can be shown of the Triton kernels without a GPU. Each part needs a process of its own."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import run

import pytest
import torch

from tests.support.gpu_chips import SHARED_BYTES

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it runs at full size")


def output_of(*command):
    done = run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make(target):
    return output_of("make", "--silent", f"PYTHON={sys.executable}", "ARGS=", target)  # or it would inherit our ARGS


@pytest.fixture(scope="module")
def variants_for():
    """Compiles for a chip on each core."""
    command = [sys.executable, "-m", "tests.support.triton_variants"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {chip: pool.submit(output_of, *command, str(chip)) for chip in SHARED_BYTES}
        yield lambda chip: [json.loads(line) for line in runs[chip].result().splitlines()]


@pytest.mark.models
@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_every_kernel_compiles_within_the_chips_shared_memory(variants_for, chip):
    variants = variants_for(chip)
    sources = "".join(path.read_text() for path in (ROOT / "shard/phalanx_shard/kernels/cuda").glob("*.py"))
    launched = set(re.findall(r"^ +(\w+)\[.*\]\(", sources, re.MULTILINE))
    for dtype in ("torch.bfloat16", "torch.float16"):
        assert {each["kernel"] for each in variants if each["dtype"] == dtype} == launched
    assert [each for each in variants if each["shared_bytes"] > SHARED_BYTES[chip] or each["tf32"]] == []


@pytest.mark.models
@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_no_step_compiles_after_warm_up(variants_for, chip):
    assert {each["phase"] for each in variants_for(chip)} == {"warm-up"}


@pytest.mark.models
@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_the_compiler_may_not_change_attentions_roundings(variants_for, chip):
    """It would fuse different products in different tiles, which the interpreter cannot show."""
    attention = [each for each in variants_for(chip) if each["kernel"] in ("attend_items", "fold_parts")]
    assert {each["fusable"] for each in attention} == {False}


@WITHOUT_GPU
def test_interpreted_kernels_and_whole_models_match_the_reference():
    output = make("test-gpu")
    assert re.search(r"test_kernels.py \.", output) and re.search(r"test_shard.py \.", output), output


@pytest.mark.models
@WITHOUT_GPU
def test_the_benchmark_runs_at_toy_size():
    rows = re.findall(r"^\| (\w+), (\d+) .*\| [\d,]+ \| [\d.]+ \| \d+% \| \d+% \|$", make("bench-gpu"), re.MULTILINE)
    assert rows == [("Decode", "1"), ("Decode", "32"), ("Decode", "256"), ("Prefill", "2")]
