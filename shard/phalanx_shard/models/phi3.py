"""Phi-3, Phi-3.5 and Phi-4: Mistral with its projections stored fused."""

from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.mistral import Mistral


class Phi3(Mistral):
    def qkv(self, name: str, bias: bool) -> tuple[Projection, Projection, Projection]:
        widths = self.config.query_width, self.config.kv_width, self.config.kv_width
        query, key, value = Projection(f"{name}.qkv_proj", sum(widths), self.hidden).split(*widths)
        return query, key, value

    def mlp(self, block_name: str, index: int) -> Mlp:
        inner = self.config.count("intermediate_size")
        gate, up = Projection(f"{block_name}.mlp.gate_up_proj", 2 * inner, self.hidden).split(inner, inner)
        down = Projection(f"{block_name}.mlp.down_proj", self.hidden, inner)
        return Mlp(self.loader, self.activation(), gate=gate, up=up, down=down)


def build(loader: WeightLoader) -> Decoder:
    return Phi3(loader).decoder()
