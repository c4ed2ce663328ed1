"""Qwen3-MoE: Qwen3 with MoE layers in some or all blocks. If it has a sliding window, every block has it."""

from dataclasses import replace

from phalanx.internal.errors import FatalError
from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.experts import Experts, SharedExpert
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def heads(self, name: str, index: int) -> Heads:
        window = self.config.window(index, slides=True) if self.config.get("use_sliding_window") else 0
        return replace(super().heads(name, index), window=window)

    def mlp(self, block_name: str, index: int) -> Mlp | Experts:
        config = self.config
        dense_blocks = config.get("mlp_only_layers", [])
        if not isinstance(dense_blocks, list) or not all(isinstance(each, int) for each in dense_blocks):
            raise FatalError(f"config.json: mlp_only_layers must be a list of integers, not {dense_blocks!r}")
        if index in dense_blocks or not config.get("num_experts") or (index + 1) % config.count("decoder_sparse_step"):
            return super().mlp(block_name, index)
        name, routing = f"{block_name}.mlp", self.routing(bool(config.get("norm_topk_prob")))
        return self.experts(name, config.count("moe_intermediate_size"), routing, self.shared_expert(name))

    def shared_expert(self, name: str) -> SharedExpert | None:
        return None


def build(loader: WeightLoader) -> Decoder:
    return Qwen3Moe(loader).decoder()
