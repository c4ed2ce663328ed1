"""DeepSeek-V3, R1 and Kimi K2: latent attention, and after some dense blocks, shared and sigmoid-routed experts."""

import math
from dataclasses import replace

from phalanx_shard.layers.attention import AnyAttention
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.experts import Experts, SharedExpert
from phalanx_shard.layers.latent_attention import LatentAttention
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class DeepSeekMoe(Llama):
    """The experts, which GLM has too."""

    def mlp(self, block_name: str, index: int) -> Mlp | Experts:
        config, name = self.config, f"{block_name}.mlp"
        if index < config.number("first_k_dense_replace", 0):
            return super().mlp(block_name, index)
        count, inner = config.count("num_experts"), config.count("moe_intermediate_size")
        bias = self.loader.vector(f"{name}.gate.e_score_correction_bias", count)
        routing = replace(
            self.routing(bool(config.get("norm_topk_prob"))),
            sigmoid_bias=bias,
            scales=bias.new_full((count,), config.number("routed_scaling_factor")),
            num_groups=config.count("n_group", 1),
            kept_groups=config.count("topk_group", 1),
        )
        shared = None
        if config.get("n_shared_experts"):
            shared = SharedExpert(self.gated_mlp(f"{name}.shared_experts", inner * config.count("n_shared_experts")))
        return self.experts(name, inner, routing, shared)


class DeepSeekV3(DeepSeekMoe):
    def rotated_head_size(self) -> int:
        return self.config.count("qk_rope_head_dim")

    def attention(self, name: str, index: int) -> AnyAttention:
        rope, size = self.config.rope, self.config.count("qk_nope_head_dim") + self.rotated_head_size()
        # YaRN's sharpening has to reach the dimensions that are not rotated too.
        growth = (
            0 if rope["rope_type"] == "default" else rope.get("mscale_all_dim", 0) * math.log(max(rope["factor"], 1))
        )
        return LatentAttention(self.loader, name, self.rotary, scale=size**-0.5 * (1 + 0.1 * growth) ** 2)


def build(loader: WeightLoader) -> Decoder:
    return DeepSeekV3(loader).decoder()
