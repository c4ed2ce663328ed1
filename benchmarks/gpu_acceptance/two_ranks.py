"""Whether two ranks can all-reduce here at all, tried without Phalanx, so that a refusal is not taken for its fault."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed

from benchmarks.gpu_acceptance.results import SkippedError

_PROBE_SECONDS = 50


def shared_gpu_environment() -> dict[str, str]:
    """Makes every Python process run shared_gpu/sitecustomize.py, the server's children too."""
    path = f"{Path(__file__).with_name('shared_gpu')}{os.pathsep}{os.environ['PYTHONPATH']}"
    return {"PYTHONPATH": path, "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}


def probe(scratch: Path, environment: dict[str, str]) -> None:
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", __name__, str(scratch / "probe-store"), "shard"]
    ranks = [subprocess.Popen([*command, str(rank)], env=os.environ | environment | loopback) for rank in range(2)]
    try:
        statuses = [rank.wait(_PROBE_SECONDS) for rank in ranks]
    except subprocess.TimeoutExpired:
        raise SkippedError("torch's own all-reduce hangs here") from None
    finally:
        for rank in ranks:
            rank.kill()
    if any(statuses):
        raise SkippedError("torch's own all-reduce fails here; the log says why")


def _all_reduce(store_path: str, rank: int) -> bool:
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(rank % gpus)
    store = distributed.FileStore(store_path, 2)
    distributed.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=2)
    values = torch.full((8,), rank + 1.0, device="cuda" if gpus else "cpu")
    distributed.all_reduce(values)
    is_right = values.tolist() == [3.0] * 8
    store.set(f"done {rank}", "")
    store.wait([f"done {1 - rank}"])  # the peer may still be reading from this rank
    return is_right


if __name__ == "__main__":
    os._exit(0 if _all_reduce(sys.argv[1], int(sys.argv[-1])) else 1)
