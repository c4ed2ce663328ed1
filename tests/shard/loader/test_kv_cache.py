"""The KV cache's type and size."""

import psutil
import pytest
import torch

from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.interface import AttentionSpec
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform.resources import Cores
from tests.support.logits import expected_logprobs, prompt_logprobs
from tests.support.marks import breadth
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
        ({"dtype": "float32", "kv_cache_dtype": "int8"}, "int8"),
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


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2"])
def test_other_servers_fp8_names_give_int8_and_say_so(tiny_llama, caplog, name):
    assert Ranks(tiny_llama, kv_cache_dtype=name, kernels="reference").info.kv_cache_dtype == "int8"
    assert f"--kv-cache-dtype {name} gives the int8 cache" in caplog.text


@pytest.mark.parametrize(("kernels", "num_shard"), [("tuned", 1), breadth("tuned", 3), breadth("reference", 2)])
def test_an_int8_cache_passes_the_self_check_and_stays_near_transformers(tiny_llama, kernels, num_shard):
    ranks = Ranks(tiny_llama, num_shard, kv_cache_dtype="int8", kernels=kernels)
    assert 1e-4 < (prompt_logprobs(ranks) - expected_logprobs(tiny_llama)).abs().mean() < 0.02


def test_an_int8_head_takes_a_byte_for_each_number_and_four_for_its_scale():
    spec = AttentionSpec(64, (0, 1, 2), 0.125)
    for kernels in (CpuKernels(Cores(1)), ReferenceKernels(torch.device("cpu"), torch.float32)):
        assert [part.nbytes for part in kernels.new_cache(spec, 5, torch.int8)] == [5 * 32 * 3 * 68] * 2


def test_a_cpus_cache_takes_memory_only_as_it_is_used(tiny_llama):
    prompt_logprobs(Ranks(tiny_llama))  # loads the kernels
    before = psutil.Process().memory_info().rss
    ranks = Ranks(tiny_llama, max_batch_total_tokens=1 << 20)
    prompt_logprobs(ranks)
    assert psutil.Process().memory_info().rss - before < ranks.shards[0].model.cache.nbytes / 4
