"""From a family's row in the table to its model."""

import importlib

from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.rank import Rank


def build_model(rank: Rank) -> Decoder:
    model: Decoder = importlib.import_module(f"phalanx_shard.models.{rank.config.family.module}").build(rank)
    return model
