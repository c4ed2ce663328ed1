"""A block with norms on both sides of each layer, optional side branches, and a learned scale on its result."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.layers.decoder import SandwichBlock
from phalanx_shard.layers.experts import Experts
from phalanx_shard.layers.linear import Linear
from phalanx_shard.layers.norm import Norm
from phalanx_shard.layers.per_layer_embedding import PerLayerGate
from phalanx_shard.loader.weight_loader import WeightLoader


class LayerScale:
    def __init__(self, loader: WeightLoader, name: str) -> None:
        self.kernels, self._scale = loader.kernels, loader.vector(name, 1)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.kernels.add(x, residual, self._scale)


class SideExperts(NamedTuple):
    """Experts that run beside the block's MLP."""

    experts: Experts
    router_norm: Norm
    input_norm: Norm
    output_norm: Norm
    mlp_output_norm: Norm


@dataclass(frozen=True)
class ScaledBlock(SandwichBlock):
    scale: LayerScale
    side: SideExperts | None
    per_layer: PerLayerGate | None

    @property
    def linears(self) -> list[Linear]:
        return [*super().linears, *(self.per_layer.linears if self.per_layer else ())]

    @property
    def moe_layers(self) -> list[Experts]:
        return [self.side.experts] if self.side else []

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None]:
        x, stream = self.attention_norm(x, residual)
        x, stream = self.mlp_norm(self.after_attention(self.attention(x, batch), None)[0], stream)
        x, beside = self.mlp(x, batch), None
        if side := self.side:
            routed = side.experts(side.input_norm(stream, None)[0], batch, side.router_norm(stream, None)[0])
            x, beside = side.mlp_output_norm(x, None)[0], side.output_norm(routed, None)[0]
        x, _ = self.after_mlp(x, beside)
        if self.per_layer:
            stream = self.scale.kernels.add(x, stream)
            x = self.per_layer(stream, batch)
        return self.scale(x, stream), None
