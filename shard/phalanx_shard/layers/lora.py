"""Multi-LoRA for one linear layer: a shrink and an expand grouped GEMM, by each row's adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from phalanx_shard.execution.batch import Grouping
from phalanx_shard.kernels.interface import Kernels

_RANK_MULTIPLE = 16  # which lets a GPU load 16 bytes at a time


class LoraLayer:
    def __init__(self, kernels: Kernels, factors: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Takes each adapter's A [rank, in] and B [out, rank]. Zeros make the ranks equal. Never quantized."""
        self._kernels = kernels
        self.num_adapters = len(factors)
        rank = -(-max(len(a) for a, _ in factors) // _RANK_MULTIPLE) * _RANK_MULTIPLE
        self.shrink = kernels.pack(torch.cat([pad(a, (0, 0, 0, rank - len(a))) for a, _ in factors]), None)
        self.expand = kernels.pack(torch.cat([pad(b, (0, rank - len(a))) for a, b in factors]), None)

    def __call__(self, x: Tensor, onto: Tensor, by_adapter: Grouping) -> Tensor:
        thin = self._kernels.grouped_linear(x, self.shrink, by_adapter)
        return self._kernels.grouped_linear(thin, self.expand, by_adapter, onto)
