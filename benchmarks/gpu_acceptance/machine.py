"""The job that names the hardware, the libraries' versions and the source that the other jobs run on."""

import hashlib
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata

import torch

from benchmarks.gpu_acceptance.aims import NO_GPU
from benchmarks.gpu_acceptance.jobs import ROOT
from benchmarks.gpu_acceptance.results import check
from phalanx_shard.platform.driver import check_driver


def source_digest() -> str:
    """A copy of the source may have no commit, or differ from it."""
    paths = sorted(path for name in ("proto", "router", "shard", "launcher") for path in (ROOT / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]


def main() -> None:
    with check("The machine") as found:
        check_driver()  # or an old driver would pass for no GPU
        found["GPU"] = NO_GPU
        if torch.cuda.is_available():
            card = torch.cuda.get_device_properties(0)
            size = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
            found["GPU"] = f"{torch.cuda.device_count()} x {card.name} ({size})"
            if shutil.which("nvidia-smi"):
                query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
                found["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
        found |= {"cores": len(os.sched_getaffinity(0)), "Python": platform.python_version()}
        found["torch"] = str(torch.__version__)
        for name in ("triton", "transformers", "vllm"):
            with suppress(metadata.PackageNotFoundError):
                found[name] = metadata.version(name)
        found["source"] = source_digest()


if __name__ == "__main__":
    main()
