"""The mixture-of-experts (MoE) layer: a router picks each token's top-k experts, which run as grouped GEMMs.

Every rank has a slice of every expert's inner width, so the ranks have equal work whichever experts are chosen.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.execution.batch import Batch
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import activation_named
from phalanx_shard.loader.weight_loader import WeightLoader


class Experts:
    gated = True

    def __init__(
        self, loader: WeightLoader, name: str, *, inner: int, normalize: bool, layers: tuple[str, str, str]
    ) -> None:
        """`layers` is what an expert's gate, up and down layers are called, if they are stored one by one."""
        config = loader.config
        self._kernels, self._group = loader.kernels, loader.group
        self.count, self.per_row = config.count("num_experts"), config.count("num_experts_per_tok")
        if self.per_row > self.count:
            raise FatalError(f"config.json has num_experts_per_tok {self.per_row}, but only {self.count} experts")
        self.activation, self.normalize = activation_named(config.get("hidden_act")), normalize
        # Never quantized: it is small, and an error in it chooses other experts.
        router = Projection(f"{name}.gate", self.count, config.hidden_size)
        self.router = loader.kernels.pack(router.read_weight(loader), None)

        if f"{name}.experts.0.{layers[0]}.weight" in loader.checkpoint:
            stacks = _read_separate(loader, [f"{name}.experts.{each}" for each in range(self.count)], layers, inner)
        else:
            stacks = _read_stacked(loader, f"{name}.experts", self.count, inner)
        self.up, self.down = (loader.pack(stack.to(loader.weight_dtype)) for stack in stacks)
        self.up_width = self.up.out_features // self.count

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Between the choice and the mix, there is a row for each of a row's experts."""
        kernels = self._kernels
        chosen, shares = kernels.choose_experts(kernels.linear(x, self.router), self.per_row, self.normalize)
        by_expert = kernels.group_rows(chosen, self.count)
        inner = kernels.activate(kernels.grouped_linear(x, self.up, by_expert), self.activation, self.gated)
        return self._group.all_reduce(kernels.mix(kernels.grouped_linear(inner, self.down, by_expert), shares))


def _read_separate(
    loader: WeightLoader, names: list[str], layers: tuple[str, str, str], inner: int
) -> Iterator[Tensor]:
    """Yields the gate and up matrices of each expert in turn, one under the other, and then the down matrices."""
    hidden, share, (gate, up, down) = loader.config.hidden_size, loader.group.share_width(inner), layers
    ups = [Projection(f"{name}.{layer}", inner, hidden) for name in names for layer in (gate, up)]
    yield torch.cat([each.part(share).read_weight(loader) for each in ups])
    yield torch.cat([Projection(f"{name}.{down}", hidden, inner).read_weight(loader, share) for name in names])


def _read_stacked(loader: WeightLoader, name: str, count: int, inner: int) -> Iterator[Tensor]:
    """The same from two tensors for all the experts, which is how transformers 5 holds them in memory."""
    hidden, share, read = loader.config.hidden_size, loader.group.share_width(inner), loader.checkpoint.read
    shape, halves = (count, 2 * inner, hidden), (share, range(inner + share.start, inner + share.stop))
    yield torch.cat([read(f"{name}.gate_up_proj", shape, range(count), half) for half in halves], dim=1).flatten(0, 1)
    yield read(f"{name}.down_proj", (count, hidden, inner), range(count), range(hidden), share).flatten(0, 1)
