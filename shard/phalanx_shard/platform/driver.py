"""Whether the NVIDIA driver can run this build of torch."""

import ctypes

import torch

from phalanx.internal.errors import FatalError


def check_driver() -> None:
    """Raises FatalError if the driver is too old. torch would still count the GPUs, and fail when it first uses one.

    Only major versions count: a driver runs the builds for all minor versions of its own CUDA, and for older ones.
    """
    if torch.version.cuda is None:
        return
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return
    major, minor = version.value // 1000, version.value % 1000 // 10
    needed = int(torch.version.cuda.partition(".")[0])
    if not 0 < major < needed:
        return
    remedy = f"Update the driver to one for CUDA {needed}" + " (580 or later)" * (needed == 13)
    if major == 12:
        release = torch.__version__.partition("+")[0]
        remedy += (
            f", or install torch for CUDA 12: `pip install torch=={release}+cu126 --index-url "
            "https://download.pytorch.org/whl/cu126`. For make and docker build, set TORCH_BACKEND=cu126"
        )
    raise FatalError(
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and the NVIDIA driver supports only "
        f"CUDA {major}.{minor}. {remedy}"
    )
