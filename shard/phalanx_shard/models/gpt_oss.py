"""gpt-oss: attention sinks, a sliding window in every other block, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.expert_weights import read_interleaved_experts
from phalanx_shard.layers.experts import Experts
from phalanx_shard.layers.linear import Projection
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class GptOss(Llama):
    def heads(self, name: str, index: int) -> Heads:
        sinks = self.loader.checkpoint.read(f"{name}.sinks", (self.config.num_heads,))
        return replace(super().heads(name, index), window=self.config.window(index, slides=index % 2 == 0), sinks=sinks)

    def mlp(self, block_name: str, index: int) -> Experts:
        name, count, inner = (
            f"{block_name}.mlp",
            self.config.count("num_experts"),
            self.config.count("intermediate_size"),
        )
        return Experts(
            self.loader,
            Projection(f"{name}.router", count, self.hidden, bias=True),
            self.routing(normalize=True),
            read_interleaved_experts(self.loader, f"{name}.experts", count, inner),
            "clamped_swiglu",
        )


def build(loader: WeightLoader) -> Decoder:
    return GptOss(loader).decoder()
