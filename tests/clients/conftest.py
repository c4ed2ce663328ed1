"""Unmodified clients, pip among them, against a real server. `make test-clients` runs these in their environments."""

import os
import subprocess
import sysconfig
from pathlib import Path

import openai
import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.servers import Server


@pytest.fixture(scope="session")
def server(smollm2):
    # lm-eval's scores are compared with those of transformers in float32.
    with Server("--model-id", SMOLLM2, "--max-batch-total-tokens", 32768, "--compute-dtype", "float32") as server:
        yield server
        assert not server.errors


@pytest.fixture(scope="session")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def run(tmp_path):
    """Runs a program of this environment, or one given by its path, in tmp_path and with the Hub switched off."""

    def run(program, *arguments, **environment):
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        finished = subprocess.run(
            [Path(sysconfig.get_path("scripts")) / program, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | offline | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert finished.returncode == 0, finished.stdout[-10_000:]
        return finished.stdout

    return run
