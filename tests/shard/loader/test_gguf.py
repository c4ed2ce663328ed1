"""GGUF files against transformers on the same weights, as the gguf package dequantizes them."""

import gguf
import pytest
import torch
from torch.testing import assert_close

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.download import locate
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.gguf.blocks import TYPE_NAMES
from phalanx_shard.loader.gguf.checkpoint import GgufCheckpoint
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from tests.support import adapters, checkpoints, gguf_files
from tests.support.gguf_files import like_q4_k_m
from tests.support.logits import PROMPT, assert_matches, expected_logprobs, prompt_logprobs
from tests.support.marks import breadth_except
from tests.support.options import options
from tests.support.ranks import Ranks

EXACT = {"dtype": "float32", "compute_dtype": "float32", "max_total_tokens": 512}
WINDOW, ORIGINAL = {"sliding_window": 40}, {"original_max_position_embeddings": 64}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}
GEMMA = WINDOW | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 9.0] * 4}
FAMILIES = {
    "Llama": {"rope_parameters": LLAMA3 | ORIGINAL, "tie_word_embeddings": True},
    "Llama biased": {"attention_bias": True, "mlp_bias": True},
    "Mistral": WINDOW,
    "Mixtral": EXPERTS,
    "Qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "rope_theta": 500.0, **ORIGINAL}},
    "Qwen3": {},
    "Qwen3Moe": EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True},
    "Gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma3Text": GEMMA | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "Phi3": WINDOW | ORIGINAL | {"head_dim": None, "partial_rotary_factor": 0.5, "rope_parameters": LONGROPE},
    "GPTNeoX": NO_GROUPS | {"rotary_pct": 0.25},
    "Bloom": NO_GROUPS | {"tie_word_embeddings": True, "max_position_embeddings": None, "intermediate_size": None},
    "GPT2": NO_GROUPS | {"tie_word_embeddings": True, "intermediate_size": None},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return gguf_files.write(tmp_path_factory.mktemp("llama"))


def converted(source, scratch, type_of=like_q4_k_m, **options):
    """The directory that a shard loads, and the twin."""
    twin = gguf_files.convert(source, scratch / "model.gguf", type_of, **options)
    return locate(str(scratch / "model.gguf"), cache=str(scratch)).directory, twin


@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_any_slice_is_read_without_loss(llama, tmp_path, type_name):
    directory, _ = converted(llama, tmp_path, lambda name: type_name)
    [stored] = (each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors if "1.ffn_down" in each.name)
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type).copy())
    for rows, inputs in [(range(256), range(512)), (range(3, 77), range(45, 331)), (range(255, 256), range(256, 320))]:
        read = GgufCheckpoint(directory).read("model.layers.1.mlp.down_proj.weight", (256, 512), rows, inputs)
        assert torch.equal(read.float(), expected[rows.start : rows.stop, inputs.start : inputs.stop])


@pytest.mark.models
@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_a_type_matches_transformers_on_any_number_of_shards(llama, tmp_path, type_name):
    directory, twin = converted(llama, tmp_path, lambda name: type_name)
    expected = expected_logprobs(twin)
    for num_shard in (1, 2, 3):
        assert_matches(Ranks(directory, num_shard, kernels="tuned", **EXACT), expected)
    errors = (prompt_logprobs(Ranks(directory, kernels="tuned")) - expected).abs()
    assert errors.mean() < 0.05 and errors.max() < 0.6  # with integer products


@pytest.mark.parametrize("case", breadth_except(FAMILIES, "Llama"))
def test_a_family_matches_transformers(tmp_path, caplog, case):
    source = gguf_files.write(tmp_path / "source", case.split()[0], **FAMILIES[case])
    directory, twin = converted(source, tmp_path)
    for num_shard in (1, 3):
        assert_matches(Ranks(directory, num_shard, kernels="reference", **EXACT), expected_logprobs(twin))
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "phalanx" in record.name]


def test_weights_keep_the_size_of_the_file_which_the_estimate_knows(llama, tmp_path):
    directory, _ = converted(llama, tmp_path)
    ranks = Ranks(directory, kernels="reference")
    assert ranks.info.dtype == "gguf-q4_k-q6_k"
    loaded = sum(weight.nbytes for weight in ranks.shards[0].model.weights)
    assert loaded == pytest.approx((tmp_path / "model.gguf").stat().st_size, rel=0.04)
    settings = options(ShardOptions, model_path=directory, device="cpu", shard_uds_path="unused")
    assert MemoryEstimate.of(ModelConfig(directory), settings, torch.float16).weight_bytes == loaded


@pytest.mark.models
def test_an_adapter_for_the_original_checkpoint_matches_peft(llama, tmp_path):
    directory, twin = converted(llama, tmp_path)
    adapter = adapters.write_adapter(twin, tmp_path / "adapter", **adapters.EVERYWHERE)
    expected = checkpoints.reference_logprobs(adapters.load_adapted(twin, adapter), PROMPT)[:-1]
    ranks = Ranks(directory, 2, adapters=[("adapter", adapter)], **EXACT)
    assert_close(prompt_logprobs(ranks, adapter=1), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_feed_forward_length(768), r"ffn_gate.weight has shape \[512, 256\], but the file's"),
        (lambda writer: writer.add_block_count(3), "lacks a tensor that its model needs"),
    ],
)
def test_metadata_that_disagrees_with_the_tensors_is_named(llama, tmp_path, edit, message):
    with pytest.raises(FatalError, match=message):
        Ranks(converted(llama, tmp_path, edit=edit)[0], kernels="reference")


def test_a_shard_that_restarts_refuses_a_file_that_has_been_replaced(llama, tmp_path):
    directory, _ = converted(llama, tmp_path)
    gguf_files.convert(llama, tmp_path / "model.gguf", lambda name: "Q8_0")
    with pytest.raises(FatalError, match=r"model\.gguf has changed since the server started"):
        GgufCheckpoint(directory)
