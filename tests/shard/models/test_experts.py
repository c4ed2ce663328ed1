"""What is particular to mixtures of experts. test_families.py compares them with transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from phalanx.internal.errors import FatalError
from phalanx_shard.kernels.cpu import grouped_gemm, pairs, program
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from tests.support import checkpoints
from tests.support.logits import assert_matches, expected_logprobs, prompt_logprobs
from tests.support.options import options
from tests.support.ranks import Ranks
from tests.support.scenario import play


@pytest.mark.parametrize(("family", "separate"), [("Mixtral", "block_sparse_moe"), ("Qwen3Moe", "mlp")])
def test_experts_may_be_stored_one_by_one_or_stacked(tmp_path, family, separate):
    expected = expected_logprobs(checkpoints.write(tmp_path, family, **checkpoints.EXPERTS))
    assert any(f".{separate}.experts.4." in name for name in load_file(tmp_path / "model.safetensors"))
    checkpoints.load_reference(tmp_path).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "stacked/model.safetensors")
    for directory in (tmp_path, tmp_path / "stacked"):
        assert_matches(Ranks(directory, 2), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantize": "int8"},
        {"dtype": "bfloat16", "compute_dtype": "float32"},
        pytest.param(
            {"dtype": "bfloat16", "compute_dtype": "bfloat16"},
            marks=pytest.mark.skipif(not pairs.AVAILABLE, reason="needs AVX-512 BF16"),
        ),
    ],
    ids=str,
)
def test_narrow_weights_match_the_reference_kernels_and_keep_their_bits(tiny_mixtral, settings):
    whole = prompt_logprobs(Ranks(tiny_mixtral, 2, kernels="tuned", **settings), [200])
    assert torch.equal(whole, prompt_logprobs(Ranks(tiny_mixtral, 2, shard_threads=2, **settings), [1, 2, 3, 194]))
    expected = prompt_logprobs(Ranks(tiny_mixtral, 2, kernels="reference", **settings | {"compute_dtype": "auto"}))
    if settings.get("compute_dtype") == "bfloat16":  # rounding now and then chooses another expert
        assert (whole - expected).abs().median() < 0.05
    else:
        assert_close(whole, expected, atol=5e-4, rtol=0)


def test_a_dense_model_without_adapters_compiles_none_of_their_kernels(tiny_llama, monkeypatch):
    compiled, modules = program._compiled, set()
    monkeypatch.setattr(program, "_compiled", lambda kernel: (modules.add(kernel.__module__), compiled(kernel))[1])
    play(Ranks(tiny_llama, kernels="tuned").shards[0])
    assert modules and grouped_gemm.__name__ not in modules


def test_the_memory_estimate_of_mixtral_is_its_published_size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"}))
    values = {"model_path": tmp_path, "num_shard": 2, "device": "cuda", "shard_uds_path": "unused"}
    half = MemoryEstimate.of(ModelConfig(tmp_path), options(ShardOptions, **values), torch.bfloat16)
    assert half.weight_bytes == pytest.approx(46.7e9, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 6}, "num_experts_per_tok 6, but only 5 experts"),
        ({"mlp_only_layers": "0"}, "mlp_only_layers must be a list of integers"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive integer"),
    ],
)
def test_bad_configs_are_refused(tmp_path, changes, message):
    checkpoints.edit_config(checkpoints.write(tmp_path, "Qwen3Moe", **checkpoints.EXPERTS), **changes)
    with pytest.raises(FatalError, match=message):
        Ranks(tmp_path)
