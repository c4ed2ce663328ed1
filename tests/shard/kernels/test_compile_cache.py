"""Triton's cache directory, which is chosen once in a process."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import phalanx_shard.kernels.cuda
from triton.runtime.cache import get_cache_manager
print(get_cache_manager("00").put(b"code", "kernel.cubin"))
"""


def cache_used(tmp_path, wanted):
    environment = os.environ | {"TRITON_CACHE_DIR": str(wanted), "TMPDIR": str(tmp_path)}
    return Path(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)).parents[1]


def test_a_writable_cache_is_kept(tmp_path):
    assert cache_used(tmp_path, tmp_path / "new/cache") == tmp_path / "new/cache"


def test_an_unwritable_cache_is_replaced_by_a_private_one(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    private = tmp_path / f"phalanx-triton-{os.getuid()}"
    assert cache_used(tmp_path, tmp_path / "file/cache") == private
    private.chmod(0o777)
    other = cache_used(tmp_path, tmp_path / "file/cache")
    assert other != private and other.parent == tmp_path
