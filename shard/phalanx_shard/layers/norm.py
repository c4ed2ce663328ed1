"""Norms, fused with the residual addition before them. Every rank holds and computes them whole."""

import torch
from torch import Tensor

from phalanx_shard.kernels.interface import HeadNorms, NormSpec
from phalanx_shard.layers.rank import Rank


class Norm:
    def __init__(self, rank: Rank, spec: NormSpec) -> None:
        self._kernels = rank.kernels
        self.spec = spec

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_and_norm(x, residual, self.spec)


def rms_norm(rank: Rank, name: str, eps: float, offset: float = 0.0) -> Norm:
    """`offset` is added to the stored weights."""
    return Norm(rank, NormSpec(_read(rank, f"{name}.weight", offset), None, eps, subtract_mean=False))


def layer_norm(rank: Rank, name: str, eps: float) -> Norm:
    return Norm(rank, NormSpec(_read(rank, f"{name}.weight"), _read(rank, f"{name}.bias"), eps, subtract_mean=True))


def head_norms(rank: Rank, query_name: str, key_name: str, eps: float, offset: float = 0.0) -> HeadNorms:
    weights = (_read(rank, f"{name}.weight", offset, rank.config.head_size) for name in (query_name, key_name))
    return HeadNorms(torch.stack(list(weights)).float(), eps)


def _read(rank: Rank, name: str, offset: float = 0.0, width: int | None = None) -> Tensor:
    stored = rank.checkpoint.read(name, (width or rank.config.hidden_size,))
    # In 16 bits, the sum would lose most digits of a small weight.
    return stored.to(rank.kernels.device, torch.float32 if offset else rank.kernels.dtype) + offset
