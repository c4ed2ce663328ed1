"""The other tests use the Triton that the pinned torch ships. This one uses the oldest that pyproject.toml allows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = ROOT / ".venv-oldest-triton"
H100_SHARED_BYTES = 227 << 10


@pytest.mark.models
@pytest.mark.timeout(900)
@pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="`make test-models` installs it")
def test_every_kernel_compiles_for_an_h100():
    path = os.pathsep.join(filter(None, [str(OLDEST_TRITON), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "tests.support.triton_variants", "90"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, text=True)
    variants = [json.loads(line) for line in output.splitlines()]
    assert {each["phase"] for each in variants} == {"warm-up"}
    assert max(each["shared_bytes"] for each in variants) <= H100_SHARED_BYTES
