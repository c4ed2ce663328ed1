"""From a family's row in the table to its model."""

import importlib
from dataclasses import replace
from functools import partial

from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.layers.rank import Rank


def build_model(rank: Rank) -> Decoder:
    assert rank.config.family is not None
    model: Decoder = importlib.import_module(f"phalanx_shard.models.{rank.config.family.module}").build(rank)
    for adapter in rank.adapters:
        adapter.refuse_unused()
    if not rank.adapters:
        return model
    return replace(model, group_by_adapter=partial(rank.kernels.group_rows, num_groups=len(rank.adapters)))
