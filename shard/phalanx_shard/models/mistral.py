"""Mistral, Ministral, and Mistral 3's text model: Llama with a sliding window in all blocks, some or none."""

from dataclasses import replace

from phalanx_shard.layers.attention import Heads
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.rotary import query_scales
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.models.llama import Llama


class Mistral(Llama):
    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        self.query_scales = query_scales(loader, loader.config.rope)

    def heads(self, name: str, index: int) -> Heads:
        window = self.config.window(index, slides=True)
        return replace(super().heads(name, index), window=window, query_scales=self.query_scales)


def build(loader: WeightLoader) -> Decoder:
    return Mistral(loader).decoder()
