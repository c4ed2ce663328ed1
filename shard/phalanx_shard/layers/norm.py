"""Norms, fused with the residual addition before them. Every rank holds and computes them whole."""

from torch import Tensor

from phalanx_shard.kernels.interface import NormSpec
from phalanx_shard.layers.rank import Rank


class Norm:
    def __init__(self, rank: Rank, spec: NormSpec) -> None:
        self._kernels = rank.kernels
        self.spec = spec

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_and_norm(x, residual, self.spec)


def rms_norm(rank: Rank, name: str, eps: float) -> Norm:
    return Norm(rank, NormSpec(_read(rank, f"{name}.weight"), None, eps, subtract_mean=False))


def layer_norm(rank: Rank, name: str, eps: float) -> Norm:
    return Norm(rank, NormSpec(_read(rank, f"{name}.weight"), _read(rank, f"{name}.bias"), eps, subtract_mean=True))


def _read(rank: Rank, name: str) -> Tensor:
    stored = rank.checkpoint.read(name, (rank.config.hidden_size,))
    return stored.to(rank.kernels.device, rank.kernels.dtype, copy=True)
