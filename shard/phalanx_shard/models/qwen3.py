"""Qwen3: Qwen with QK norm, an RMSNorm on each query and key head before RoPE."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.norm import head_norms
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.qwen2 import Qwen


class Qwen3(Qwen):
    def heads(self, name: str, index: int) -> Heads:
        norms = head_norms(self.loader, f"{name}.q_norm", f"{name}.k_norm", self.config.number("rms_norm_eps"))
        return replace(super().heads(name, index), norms=norms)


def build(loader: WeightLoader) -> Decoder:
    return Qwen3(loader).decoder()
