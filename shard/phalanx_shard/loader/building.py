"""Builds a built-in family's model, by importing its file in `models`."""

import importlib
from dataclasses import replace
from functools import partial

from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.loader.weight_loader import WeightLoader


def build_model(loader: WeightLoader) -> Decoder:
    assert loader.config.family is not None
    model: Decoder = importlib.import_module(f"phalanx_shard.models.{loader.config.family.module}").build(loader)
    for adapter in loader.adapters:
        adapter.refuse_unused()
    if not loader.adapters:
        return model
    return replace(model, group_by_adapter=partial(loader.kernels.group_rows, num_groups=len(loader.adapters)))
