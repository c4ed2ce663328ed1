"""Qwen3.5's text model, dense or MoE: Qwen3-Next with its DeltaNet's inputs stored as four layers.

Its multimodal RoPE is the usual one for text, since a text token has the same position on all three axes.
"""

from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.linear_attention import DeltaShape
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.qwen3_next import Qwen3Next


class Qwen35(Qwen3Next):
    def delta_inputs(self, name: str, shape: DeltaShape) -> list[list[Projection]]:
        heads, qkv_widths = shape.key_heads, [shape.key_heads * width for width in shape.qkv_widths]
        layers = Projection(f"{name}.in_proj_qkv", sum(qkv_widths), self.hidden).split(*qkv_widths)
        for suffix, width in zip("zba", shape.gate_widths, strict=True):
            layers.append(Projection(f"{name}.in_proj_{suffix}", heads * width, self.hidden))
        return [layer.split(*[len(layer.span) // heads] * heads) for layer in layers]


def build(loader: WeightLoader) -> Decoder:
    return Qwen35(loader).decoder()
