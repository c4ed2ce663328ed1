"""The mixture-of-experts (MoE) layer: a router picks each token's top-k experts, which run as grouped GEMMs.

Every rank has a slice of every expert's inner width, so the ranks have equal work whichever experts are chosen.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.execution.batch import Batch
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import activation_named
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.quantization.matrix import Matrix, can_fuse, dense, fuse, map_rows, stack

logger = logging.getLogger(__name__)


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
        self.router = loader.kernels.pack(dense(router.read_weight(loader)).to(loader.weight_dtype), None)

        if f"{name}.experts.0.{layers[0]}.weight" in loader.checkpoint:
            stacks = _read_separate(loader, [f"{name}.experts.{each}" for each in range(self.count)], layers, inner)
        else:
            stacks = _read_stacked(loader, f"{name}.experts", self.count, inner)
        self.up, self.down = map(loader.pack, stacks)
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
) -> Iterator[Matrix]:
    """Yields the gate and up matrices of each expert in turn, one under the other, and then the down matrices."""
    hidden, share, (gate, up, down) = loader.config.hidden_size, loader.group.share_width(inner), layers

    def read_up(name: str) -> list[Matrix]:
        return [Projection(f"{name}.{layer}", inner, hidden).part(share).read_weight(loader) for layer in (gate, up)]

    yield _stacked(names[0], [read_up(name) for name in names])
    yield _stacked(
        names[0], [[Projection(f"{name}.{down}", hidden, inner).read_weight(loader, share)] for name in names]
    )


def _read_stacked(loader: WeightLoader, name: str, count: int, inner: int) -> Iterator[Matrix]:
    """The same from two tensors for all the experts, which is how transformers 5 holds them in memory."""
    hidden, share, read = loader.config.hidden_size, loader.group.share_width(inner), loader.checkpoint.read_matrix
    shape, halves = (count, 2 * inner, hidden), (share, range(inner + share.start, inner + share.stop))
    both = [read(f"{name}.gate_up_proj", shape, range(count), half, range(hidden)) for half in halves]

    def of_expert(expert: int, rows: Tensor) -> Tensor:
        return rows[expert * len(share) : (expert + 1) * len(share)]

    yield _stacked(name, [[map_rows(half, partial(of_expert, expert)) for half in both] for expert in range(count)])
    yield read(f"{name}.down_proj", (count, hidden, inner), range(count), range(hidden), share)


def _stacked(name: str, experts: Sequence[Sequence[Matrix]]) -> Matrix:
    """Each expert is some matrices with the same inputs."""
    is_uniform = all(can_fuse(parts[0], part) for parts in experts for part in parts)
    if is_uniform and (stacked := stack([fuse(parts) for parts in experts])) is not None:
        return stacked
    logger.warning(f"{name} and its neighbours are not quantized alike, so this layer's experts are held unquantized")
    return torch.cat([dense(part) for parts in experts for part in parts])
