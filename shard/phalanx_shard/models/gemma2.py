"""Gemma 2: norms on both sides of each layer, a sliding window in every other block, and logit soft-capping."""

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Block, Decoder, SandwichBlock
from phalanx_shard.layers.embedding import token_tables
from phalanx_shard.layers.norm import Norm, rms_norm
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class Gemma2(Llama):
    def decoder(self) -> Decoder:
        root, head_name = self.roots()
        embedding, head = token_tables(self.loader, f"{root}.embed_tokens", head_name, scale=self.hidden**0.5)
        soft_cap = self.config.number("final_logit_softcapping", 0.0)
        return Decoder(embedding, self.blocks(root), self.norm(f"{root}.norm"), head, logit_soft_cap=soft_cap)

    def block(self, name: str, index: int) -> Block:
        return SandwichBlock(
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", index),
            self.norm(f"{name}.pre_feedforward_layernorm"),
            self.mlp(name, index),
            after_attention=self.norm(f"{name}.post_attention_layernorm"),
            after_mlp=self.norm(f"{name}.post_feedforward_layernorm"),
        )

    def norm(self, name: str) -> Norm:
        return rms_norm(self.loader, name, self.config.number("rms_norm_eps"), offset=1.0)

    def heads(self, name: str, index: int) -> Heads:
        return Heads(
            scale=self.config.number("query_pre_attn_scalar") ** -0.5,
            rotary=self.rotary,
            window=self.config.window(index, self.slides(index)),
            soft_cap=self.config.number("attn_logit_softcapping", 0.0),
        )

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.count("sliding_window_pattern") > 0

    def activation(self) -> str:
        return str(self.config.get("hidden_activation", "gelu_pytorch_tanh"))


def build(loader: WeightLoader) -> Decoder:
    return Gemma2(loader).decoder()
