import os
from pathlib import Path

HERE = Path(__file__).parent
PYTEST = HERE.parents[1] / ".venv-text-generation/bin/pytest"


def test_the_client_in_its_own_environment(server, run, tmp_path):
    isolation = ["--noconftest", "--config-file", os.devnull, "--rootdir", tmp_path]
    output = run(PYTEST, *isolation, HERE / "text_generation_cases.py", SERVER_URL=server.url)
    assert " passed" in output and " skipped" not in output
