"""Qwen3-Next: Gated DeltaNet in three blocks of four, gated attention in the rest, and MoE with a shared expert."""

from dataclasses import replace
from itertools import accumulate, pairwise

from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.experts import SharedExpert
from phalanx_shard.layers.gated_attention import GatedAttention
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.linear_attention import DeltaShape, GatedDeltaNet
from phalanx_shard.layers.norm import Norm, head_norms, rms_norm
from phalanx_shard.loader.config import LINEAR_ATTENTION
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.qwen3_moe import Qwen3Moe


class Qwen3Next(Qwen3Moe):
    def block(self, name: str, index: int) -> Block:
        if self.config.layer_types[index] != LINEAR_ATTENTION:
            return super().block(name, index)
        layer, shape = f"{name}.linear_attn", DeltaShape(self.config)
        return Block(
            self.norm(f"{name}.input_layernorm"),
            GatedDeltaNet(self.loader, layer, shape, self.delta_inputs(layer, shape)),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, index),
        )

    def delta_inputs(self, name: str, shape: DeltaShape) -> list[list[Projection]]:
        """Two stored layers, each with all that belongs to one key head side by side."""
        widths = (*shape.qkv_widths, *shape.gate_widths)
        inputs = []
        for suffix, runs in (("in_proj_qkvz", widths[:4]), ("in_proj_ba", widths[4:])):
            whole = Projection(f"{name}.{suffix}", shape.key_heads * sum(runs), self.hidden)
            heads = whole.split(*[sum(runs)] * shape.key_heads)
            inputs += [[head.part(range(*run)) for head in heads] for run in pairwise(accumulate(runs, initial=0))]
        return inputs

    def norm(self, name: str) -> Norm:
        return rms_norm(self.loader, name, self.config.number("rms_norm_eps"), offset=1.0)

    def attention(self, name: str, index: int) -> Attention:
        bias = self.config.get("attention_bias", False)
        query, key, value = self.qkv(name, bias)
        query, gate = replace(query, out_features=2 * query.out_features).deinterleave(2, self.config.head_size)
        output = Projection(f"{name}.o_proj", self.hidden, self.config.query_width, bias)
        return GatedAttention(self.loader, query, key, value, gate, output, self.heads(name, index))

    def heads(self, name: str, index: int) -> Heads:
        eps = self.config.number("rms_norm_eps")
        norms = head_norms(self.loader, f"{name}.q_norm", f"{name}.k_norm", eps, offset=1.0)
        return Heads(scale=self.config.head_size**-0.5, norms=norms, rotary=self.rotary)

    def shared_expert(self, name: str) -> SharedExpert:
        mlp = self.gated_mlp(f"{name}.shared_expert", self.config.count("shared_expert_intermediate_size"))
        return SharedExpert(mlp, Projection(f"{name}.shared_expert_gate", 1, self.hidden))


def build(loader: WeightLoader) -> Decoder:
    return Qwen3Next(loader).decoder()
