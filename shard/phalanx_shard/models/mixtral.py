"""Mixtral: Mistral with a mixture of experts (MoE) in every block."""

from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.experts import Experts
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.mistral import Mistral


class Mixtral(Mistral):
    def mlp(self, block_name: str, index: int) -> Experts:
        name = f"{block_name}.block_sparse_moe"
        if f"{block_name}.mlp.gate.weight" in self.loader.checkpoint:  # as transformers 5 names it in memory
            name = f"{block_name}.mlp"
        inner = self.config.count("intermediate_size")
        return self.experts(name, inner, self.routing(normalize=True), layers=("w1", "w3", "w2"))


def build(loader: WeightLoader) -> Decoder:
    return Mixtral(loader).decoder()
