"""`make test-gpu` runs these in a process of their own, with no network and without the conftest.py above.

With no GPU they run at toy size on the CPU, through Triton's interpreter.
"""

import gc
import os
import sys

import pytest
import torch

from tests.support import triton_interpreter

# A GPU machine need not have these. Hiding them everywhere makes CI notice if one creeps in.
ABSENT = ("fastapi", "grpc_health", "grpc_reflection", "llguidance", "msgspec", "opentelemetry", "pydantic", "uvicorn")
for absent in ABSENT:
    sys.modules.setdefault(absent, None)

if not torch.cuda.is_available():
    triton_interpreter.switch_on()
    # torch's CPU product stands in for cuBLAS. With AMX it reads past the rows of a slice, into the tests' NaN padding.
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")


def pytest_report_header():
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "NO GPU: toy sizes, interpreted on the CPU"
    return f"torch {torch.__version__}, {device}"


@pytest.fixture(autouse=True)
def free_gpu_memory():
    """A shard takes what it finds free, so the last test's must be gone."""
    yield
    if not torch.cuda.is_available():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # After a fault this process can never use the GPU again, so all its later tests would fail. xdist replaces it.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0)  # a shard's cap would outlast it
