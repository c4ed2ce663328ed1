"""Gemma 3's text model: Gemma 2 with QK norm, and a RoPE of their own for the sliding-window blocks."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.norm import head_norms
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        self.window_rotary = rotary_table(loader, loader.config.window_rope)

    def heads(self, name: str, index: int) -> Heads:
        heads, eps = super().heads(name, index), self.config.number("rms_norm_eps")
        norms = head_norms(self.loader, f"{name}.q_norm", f"{name}.k_norm", eps, offset=1.0)
        return replace(heads, norms=norms, rotary=self.window_rotary if heads.window else self.rotary, soft_cap=0.0)


def build(loader: WeightLoader) -> Decoder:
    return Gemma3(loader).decoder()
