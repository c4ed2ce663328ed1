"""The KV cache's type and size."""

import pytest
import torch

from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from tests.support.options import options
from tests.support.ranks import Ranks


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dtype": "float32"}, "float32"),
        ({"dtype": "float16"}, "float16"),
        ({"dtype": "float16", "compute_dtype": "float32"}, "float32"),
        ({"dtype": "float16", "kv_cache_dtype": "float32"}, "float32"),
        ({"dtype": "float16", "kernels": "reference"}, "float32"),
    ],
    ids=str,
)
def test_the_type_follows_the_weights_unless_precision_is_asked_for(tiny_llama, settings, expected):
    assert Ranks(tiny_llama, **settings).info.kv_cache_dtype == expected
    values = {"model_path": tiny_llama, "device": "cpu", "shard_uds_path": "unused"}
    estimated, explicit = (
        MemoryEstimate.of(ModelConfig(tiny_llama), options(ShardOptions, **each), getattr(torch, settings["dtype"]))
        for each in (values | settings, values | {"kv_cache_dtype": expected})
    )
    assert estimated.block_bytes == explicit.block_bytes
