"""Asynchronous host-device copies of a step's inputs and results. Only `Readback.wait` waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

_NUMPY_DTYPES = {torch.int32: np.int32, torch.float32: np.float32}


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    host = _staged(np.array(values, dtype, order="C"), device)  # a view may have strides that torch refuses
    return host if device.type == "cpu" else host.to(device, non_blocking=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    target.copy_(_staged(values, target.device), non_blocking=True)


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the stream.

    Each upload gets a pinned block of its own, which torch keeps until the copy is done. A block that was used again
    for the next step could be overwritten before this step's copy has run.
    """
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


class Readback:
    """One queued copy of int32 and float32 tensors to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        words = torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors])
        copied = words.to("cpu", non_blocking=True).numpy()  # torch pins the target of such a copy
        self._wait_for_copy = mark_stream(words.device)
        self._arrays, end = [], 0
        for tensor in tensors:
            start, end = end, end + tensor.numel()
            self._arrays.append(copied[start:end].view(_NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape))

    def wait(self) -> list[NDArray[Any]]:
        """From any thread, and any number of times. It does not wait for what was queued later."""
        self._wait_for_copy()
        return self._arrays


def mark_stream(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for all that has been queued on the device so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize
