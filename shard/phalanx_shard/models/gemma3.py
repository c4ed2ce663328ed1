"""Gemma 3's text model: Gemma 2 with normalised heads, and angles of their own for the blocks with a window."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.norm import head_norms
from phalanx_shard.layers.rank import Rank
from phalanx_shard.layers.rotary import rotary_table
from phalanx_shard.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.window_rotary = rotary_table(rank, rank.config.window_rope)

    def heads(self, name: str, index: int) -> Heads:
        heads, eps = super().heads(name, index), self.config.number("rms_norm_eps")
        norms = head_norms(self.rank, f"{name}.q_norm", f"{name}.k_norm", eps, offset=1.0)
        return replace(heads, norms=norms, rotary=self.window_rotary if heads.window else self.rotary, soft_cap=0.0)


def build(rank: Rank) -> Decoder:
    """A multimodal checkpoint has the text model under one of two names. Its other weights are never read."""
    if "model.norm.weight" in rank.checkpoint:
        return Gemma3(rank).decoder()
    if "language_model.model.norm.weight" in rank.checkpoint:
        return Gemma3(rank).decoder("language_model.model", "language_model.lm_head")
    return Gemma3(rank).decoder("model.language_model")
