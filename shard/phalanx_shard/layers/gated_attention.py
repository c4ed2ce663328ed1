"""Attention whose output is multiplied by a sigmoid gate before the output projection."""

from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import Activation
from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.linear import ColumnParallelLinear, Linear, Projection
from phalanx_shard.loader.weight_loader import WeightLoader


class GatedAttention(Attention):
    def __init__(
        self,
        loader: WeightLoader,
        query: Projection,
        key: Projection,
        value: Projection,
        gate: Projection,
        output: Projection,
        heads: Heads,
    ) -> None:
        super().__init__(loader, query, key, value, output, heads)
        self.gate = ColumnParallelLinear(loader, gate.part(self.query_span))

    @property
    def linears(self) -> list[Linear]:
        return [*super().linears, self.gate]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        both = self._kernels.join_columns([self.gate(x, batch), self.attend(self.qkv(x, batch), batch)])
        return self.output(self._kernels.activate(both, Activation.SIGMOID, gated=True), batch)
