"""Dummy weights, random or on the meta device: for the self-check, and to size a model that is not downloaded."""

import math
import zlib

import torch
from torch import Tensor

_PERIOD = 65521  # a prime, so that the rows of a matrix differ


def noise(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Normal numbers on the host. They repeat after a while, since drawing billions would take minutes."""
    count = math.prod(shape)
    drawn = torch.randn(min(count, _PERIOD), generator=torch.Generator().manual_seed(seed)) * scale
    return drawn.to(dtype).repeat(-(-count // _PERIOD))[:count].view(shape)


class DummyWeights:
    """Has every tensor that it is asked for, of a size that keeps activations near 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __contains__(self, name: str) -> bool:
        return True

    def differ(self, first: str, second: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor:
        return self.whole(name, shape)[tuple(slice(span.start, span.stop) for span in spans)]

    def whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        scale = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        values = noise(*shape, scale=scale, dtype=self.dtype, seed=zlib.crc32(name.encode()))
        return values + 1 if len(shape) == 1 and name.endswith(".weight") else values


class MetaWeights(DummyWeights):
    """Tensors on the meta device, which have shapes and take no memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.shapes: dict[str, tuple[int, ...]] = {}  # of all that were asked for

    def whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, dtype=self.dtype, device="meta")
