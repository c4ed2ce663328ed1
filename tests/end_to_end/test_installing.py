import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.servers import Server, answer_of

ROOT = Path(__file__).parents[2]


def test_a_wheel_serves_outside_the_checkout(tiny_llama, tiny_server, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    # Borrows the dependencies. A path in a .pth file does not bring along that directory's editable install.
    [packages] = (tmp_path / "venv/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "phalanx/v1/generation.proto").exists()

    # A first start in every way: it compiles its own kernels.
    environment = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    program = [tmp_path / "venv/bin/phalanx"]
    with Server(
        "--model-id", tiny_llama, "--num-shard", 2, program=program, cwd=tmp_path, environment=environment
    ) as server:
        expected = tiny_server.client.generate("hi", max_new_tokens=9)
        assert answer_of(server.client.generate("hi", max_new_tokens=9)) == answer_of(expected)
    assert list(tmp_path.glob("cache/phalanx/kernels-*/*/*.nbc"))
