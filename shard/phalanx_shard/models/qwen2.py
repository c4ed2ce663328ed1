"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and an optional window in the last layers."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.linear import Projection
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class Qwen(Llama):
    """What Qwen2 and Qwen3 have in common."""

    def heads(self, name: str, index: int) -> Heads:
        window = self.config.window(index, slides=index >= self.config.get("max_window_layers", 0))
        return replace(super().heads(name, index), window=window if self.config.get("use_sliding_window") else 0)


class Qwen2(Qwen):
    def qkv(self, name: str, bias: bool) -> tuple[Projection, Projection, Projection]:
        return super().qkv(name, bias=True)


def build(loader: WeightLoader) -> Decoder:
    return Qwen2(loader).decoder()
