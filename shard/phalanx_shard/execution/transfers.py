"""Host-to-device and device-to-host copies of a step's small arrays. Only `read_back` synchronizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cpu":
        return host
    # A copy from pageable memory may wait for the stream. torch keeps the pinned block until the copy is done.
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def read_back(tensors: Sequence[Tensor]) -> list[Any]:
    """Tensors of int32 and float32, as nested lists."""
    return [tensor.tolist() for tensor in (tensors if tensors[0].is_cpu else copy_together(tensors))]


def copy_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors of 32-bit elements to the host in one copy."""
    words = torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors]).cpu()
    parts = words.split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
