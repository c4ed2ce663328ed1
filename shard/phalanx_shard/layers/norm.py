"""RMSNorm, LayerNorm and QK norm. The first two are fused with the residual addition. None is sharded."""

import torch
from torch import Tensor

from phalanx_shard.kernels.interface import HeadNorms, NormSpec
from phalanx_shard.loader.weight_loader import WeightLoader


class Norm:
    def __init__(self, loader: WeightLoader, spec: NormSpec) -> None:
        self._kernels = loader.kernels
        self.spec = spec

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_and_norm(x, residual, self.spec)


class NoNorm(Norm):
    """Before a first block whose input has been normalized already."""

    def __init__(self) -> None:
        pass

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        assert residual is None
        return x, x


def rms_norm(loader: WeightLoader, name: str, eps: float, offset: float = 0.0, width: int | None = None) -> Norm:
    """`offset` is added to the stored weights."""
    return rms_norm_by(loader, _read(loader, f"{name}.weight", offset, width), eps)


def rms_norm_by(loader: WeightLoader, weight: Tensor, eps: float) -> Norm:
    return Norm(loader, NormSpec(weight, None, eps, subtract_mean=False))


def layer_norm(loader: WeightLoader, name: str, eps: float, bias: bool = True) -> Norm:
    """Checkpoints that were converted from TensorFlow have its names."""
    is_converted = f"{name}.gamma" in loader.checkpoint and f"{name}.weight" not in loader.checkpoint
    weight, shift = ("gamma", "beta") if is_converted else ("weight", "bias")
    shifts = _read(loader, f"{name}.{shift}") if bias else None
    return Norm(loader, NormSpec(_read(loader, f"{name}.{weight}"), shifts, eps, subtract_mean=True))


def head_norms(loader: WeightLoader, query_name: str, key_name: str, eps: float, offset: float = 0.0) -> HeadNorms:
    weights = (_read(loader, f"{name}.weight", offset, loader.config.head_size) for name in (query_name, key_name))
    return HeadNorms(torch.stack(list(weights)).float(), eps)


def head_and_value_norms(loader: WeightLoader, query_name: str, key_name: str, eps: float, size: int) -> HeadNorms:
    """The values' norm has no weights."""
    queries, keys = (loader.vector(f"{name}.weight", size) for name in (query_name, key_name))
    return HeadNorms(torch.stack([queries, keys, torch.ones_like(keys)]), eps)


def _read(loader: WeightLoader, name: str, offset: float = 0.0, width: int | None = None) -> Tensor:
    stored = loader.checkpoint.read(name, (width or loader.config.hidden_size,))
    # In 16 bits, the sum would lose most digits of a small weight.
    return stored.to(loader.kernels.device, torch.float32 if offset else loader.kernels.dtype) + offset
