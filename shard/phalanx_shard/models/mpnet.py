"""MPNet: RoBERTa with a relative position bias, and no token types."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.distance_bias import distance_bias
from phalanx_shard.layers.encoder import Encoder
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.roberta import Roberta


class MpNet(Roberta):
    wrapper = "mpnet."
    attention_names = ("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o")
    norm_names = ("attention.LayerNorm", "output.LayerNorm")

    def heads(self) -> Heads:
        name = f"{self.root}encoder.relative_attention_bias"
        return replace(super().heads(), distance_bias=distance_bias(self.loader, name, 128, both_ways=True))


def build(loader: WeightLoader) -> Encoder:
    return MpNet(loader).encoder()
