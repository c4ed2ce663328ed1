"""Qwen3: each query and key head is normalised before it is rotated."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.norm import head_norms
from phalanx_shard.layers.rank import Rank
from phalanx_shard.models.qwen2 import Qwen


class Qwen3(Qwen):
    def heads(self, name: str, index: int) -> Heads:
        norms = head_norms(self.rank, f"{name}.q_norm", f"{name}.k_norm", self.config.number("rms_norm_eps"))
        return replace(super().heads(name, index), norms=norms)


def build(rank: Rank) -> Decoder:
    return Qwen3(rank).decoder()
