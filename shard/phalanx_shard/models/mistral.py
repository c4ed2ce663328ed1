"""Mistral: Llama with a sliding window, which its later versions switch off."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class Mistral(Llama):
    def heads(self, name: str, index: int) -> Heads:
        return replace(super().heads(name, index), window=self.config.window(index, slides=True))


def build(loader: WeightLoader) -> Decoder:
    return Mistral(loader).decoder()
