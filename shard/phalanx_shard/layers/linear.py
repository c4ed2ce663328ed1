"""Linear layers, split over the ranks by their outputs or by their inputs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx_shard.layers.rank import Rank


@dataclass(frozen=True)
class Projection:
    """Names a linear layer in the checkpoint, or a run of its outputs."""

    name: str
    out_features: int
    in_features: int
    bias: bool = False
    transposed: bool = False  # stored as [in, out]
    outputs: range | None = None

    @property
    def span(self) -> range:
        return range(self.out_features) if self.outputs is None else self.outputs

    def part(self, outputs: range) -> "Projection":
        return replace(self, outputs=self.span[outputs.start : outputs.stop])

    def split(self, *widths: int) -> list["Projection"]:
        """Take apart layers that are stored fused."""
        return [self.part(range(sum(widths[:index]), sum(widths[: index + 1]))) for index in range(len(widths))]

    def read_weight(self, rank: Rank, inputs: range | None = None) -> Tensor:
        shape = (self.out_features, self.in_features)
        spans = (self.span, range(self.in_features) if inputs is None else inputs)
        if self.transposed:
            return rank.checkpoint.read(f"{self.name}.weight", shape[::-1], *spans[::-1]).T.to(rank.weight_dtype)
        return rank.checkpoint.read(f"{self.name}.weight", shape, *spans).to(rank.weight_dtype)

    def read_bias(self, rank: Rank) -> Tensor:
        return rank.checkpoint.read(f"{self.name}.bias", (self.out_features,), self.span)


class ColumnParallelLinear:
    """This rank's parts of some projections of one input, side by side in a single product."""

    def __init__(self, rank: Rank, *parts: Projection) -> None:
        self._kernels = rank.kernels
        bias = torch.cat([part.read_bias(rank) for part in parts]) if parts[0].bias else None
        self.weight = rank.pack(torch.cat([part.read_weight(rank) for part in parts]), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.weight)


class RowParallelLinear:
    """Takes this rank's span of the inputs, and gives every rank the whole output."""

    def __init__(self, rank: Rank, projection: Projection, inputs: range) -> None:
        self._kernels, self._group = rank.kernels, rank.group
        adds_bias = projection.bias and rank.group.rank == 0  # or the sum would have it once per rank
        bias = projection.read_bias(rank) if adds_bias else None
        self.weight = rank.pack(projection.read_weight(rank, inputs), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self._kernels.linear(x, self.weight))
