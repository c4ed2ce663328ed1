"""The mixture-of-experts (MoE) layer: a router picks each token's top-k experts, which run as grouped GEMMs.

Every rank has a slice of every expert's inner width, so the ranks have equal work whichever experts are chosen.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import Activation, ExpertRouting, PackedWeight
from phalanx_shard.layers.expert_weights import Stack
from phalanx_shard.layers.linear import Linear, Projection
from phalanx_shard.layers.mlp import Mlp, activation_named
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.quantization.matrix import dense

__all__ = ["ExpertRouting", "Experts", "SharedExpert"]


class SharedExpert(NamedTuple):
    """One that every token goes through."""

    mlp: Mlp
    gate: Projection | None = None  # whose one output, after a sigmoid, weights it


class Experts:
    gated = True

    def __init__(
        self,
        loader: WeightLoader,
        router: Projection,
        routing: ExpertRouting,
        stacks: Iterable[Stack],
        activation: str,
        shared: SharedExpert | None = None,
    ) -> None:
        """The stacks are the gate and up matrices of each expert in turn, and then the down matrices."""
        self._kernels, self._group = loader.kernels, loader.group
        self.count, self.routing, self.activation = router.out_features, routing, activation_named(activation)
        _check(routing, self.count)
        self.router = _unquantized(loader, router)
        self.up, self.down = (loader.pack(*stack) for stack in stacks)
        self.up_width = self.up.out_features // self.count
        self._shared = None if shared is None else shared.mlp
        self._shared_gate = None if shared is None or shared.gate is None else _unquantized(loader, shared.gate)

    @property
    def linears(self) -> list[Linear]:
        return [] if self._shared is None else self._shared.linears

    @property
    def gates(self) -> list[PackedWeight]:
        return [self.router] if self._shared_gate is None else [self.router, self._shared_gate]

    def __call__(self, x: Tensor, batch: Batch, routed_by: Tensor | None = None) -> Tensor:
        """Between the choice and the mix, there is a row for each of a row's experts."""
        kernels = self._kernels
        logits = kernels.linear(x if routed_by is None else routed_by, self.router)
        chosen, shares = kernels.choose_experts(logits, self.routing)
        by_expert = kernels.group_rows(chosen, self.count)
        inner = kernels.activate(kernels.grouped_linear(x, self.up, by_expert), self.activation, self.gated)
        y = kernels.mix(kernels.grouped_linear(inner, self.down, by_expert), shares)
        return self._group.all_reduce(
            y if self._shared is None else kernels.add(y, self._shared_part(self._shared, x, batch))
        )

    def _shared_part(self, mlp: Mlp, x: Tensor, batch: Batch) -> Tensor:
        kernels, y = self._kernels, mlp.own_part(x, batch)
        if self._shared_gate is None:
            return y
        return kernels.mix(y, kernels.activate(kernels.linear(x, self._shared_gate), Activation.SIGMOID, gated=False))


def _unquantized(loader: WeightLoader, gate: Projection) -> PackedWeight:
    """A gate is small, and an error in it chooses other experts."""
    weight = dense(gate.read_weight(loader)).to(loader.weight_dtype)
    return loader.kernels.pack(weight, gate.read_bias(loader) if gate.bias else None)


def _check(routing: ExpertRouting, count: int) -> None:
    size, rest = divmod(count, routing.num_groups)
    if rest or routing.kept_groups > routing.num_groups or (routing.num_groups > 1 and size < 2):
        raise FatalError(
            f"config.json: {count} experts cannot make n_group {routing.num_groups} equal groups of at least 2, "
            f"of which topk_group {routing.kept_groups} are kept"
        )
    if routing.per_row > size * routing.kept_groups:
        raise FatalError(
            f"config.json has num_experts_per_tok {routing.per_row}, but only {size * routing.kept_groups} experts"
        )
