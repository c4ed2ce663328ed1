import pytest
import torch

from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.platform.resources import Cores


@pytest.fixture(scope="session")
def tuned():
    return CpuKernels(Cores(3))


@pytest.fixture(scope="session")
def tuned_alone():
    return CpuKernels(Cores(1))


@pytest.fixture(scope="session")
def reference():
    return ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
