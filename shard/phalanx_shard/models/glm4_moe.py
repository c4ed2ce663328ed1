"""GLM-4.5, 4.6 and 4.7: DeepSeek's experts, with ordinary attention that has partial RoPE and optional QK norm."""

from dataclasses import replace

from phalanx_shard.layers.attention import Attention, Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.norm import head_norms
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.deepseek_v3 import DeepSeekMoe


class Glm4Moe(DeepSeekMoe):
    def attention(self, name: str, index: int) -> Attention:
        qkv = self.qkv(name, self.config.get("attention_bias", False))
        output = Projection(f"{name}.o_proj", self.hidden, self.config.query_width)
        return Attention(self.loader, *qkv, output, self.heads(name, index))

    def heads(self, name: str, index: int) -> Heads:
        heads, eps = super().heads(name, index), self.config.number("rms_norm_eps")
        if not self.config.get("use_qk_norm"):
            return heads
        return replace(heads, norms=head_norms(self.loader, f"{name}.q_norm", f"{name}.k_norm", eps))


def build(loader: WeightLoader) -> Decoder:
    return Glm4Moe(loader).decoder()
