"""Quantized checkpoints against transformers on the same weights, dequantized."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from phalanx_shard.loader.checkpoint import Checkpoint
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from tests.support import adapters, checkpoints, quantized
from tests.support.families import CASES
from tests.support.logits import PROMPT, assert_matches, expected_logprobs, prompt_logprobs
from tests.support.marks import breadth, breadth_except
from tests.support.options import options
from tests.support.quantized import FORMATS
from tests.support.ranks import Ranks

EXACT = {"compute_dtype": "float32"}
NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda name: quantized.write(tmp_path_factory.mktemp("format"), FORMATS[name]))


def estimate(directory, **settings):
    values = {"model_path": directory, "device": "cpu", "shard_uds_path": "unused"} | settings
    return MemoryEstimate.of(ModelConfig(directory), options(ShardOptions, **values), torch.float32)


@pytest.mark.parametrize("name", FORMATS)
def test_any_slice_is_read_without_loss(written, name):
    directory, twin = written(name)
    checkpoint, dense = Checkpoint(directory, ModelConfig(directory).quantization), Checkpoint(twin)
    for layer, shape in [("self_attn.o_proj", (128, 192)), ("mlp.down_proj", (128, 320))]:
        for spans in [tuple(map(range, shape)), (range(3, 77), range(45, 131)), (range(127, 128), range(64, 160))]:
            arguments = f"model.layers.1.{layer}.weight", shape, *spans
            assert torch.equal(checkpoint.read_matrix(*arguments).dequantize(), dense.read_matrix(*arguments))


@pytest.mark.parametrize("name", breadth_except(FORMATS, "GPTQ act-order"))
def test_a_format_matches_transformers_on_any_number_of_shards(written, caplog, name):
    directory, twin = written(name)
    expected = expected_logprobs(twin)
    for num_shard in (1, 2, 3):
        assert_matches(Ranks(directory, num_shard, kernels="tuned", **EXACT), expected)
    assert "no place" not in caplog.text


@pytest.mark.models
@pytest.mark.parametrize("name", ["W4A16", "W8A8", "FP8 dynamic", "MXFP4", "GPTQ act-order", "AWQ"])
def test_integer_arithmetic_stays_close(written, name):
    directory, twin = written(name)
    errors = (prompt_logprobs(Ranks(directory, 2, kernels="tuned")) - expected_logprobs(twin)).abs()
    assert errors.mean() < 0.03 and errors.max() < 0.3


@pytest.mark.parametrize(
    ("family", "shape", "name"),
    [
        breadth("Phi3", {"head_dim": None}, "fp8 by block"),
        breadth("Phi3", {"head_dim": None}, "AWQ"),
        breadth("GPT2", NO_GROUPS | {"tie_word_embeddings": True}, "GPTQ act-order"),
        breadth("GPTNeoX", NO_GROUPS, "W4A16 asymmetric"),
        breadth("Bloom", NO_GROUPS | {"max_position_embeddings": None}, "GPTQ"),
        breadth("Qwen2", {"tie_word_embeddings": True}, "AWQ"),
        breadth("Mixtral", quantized.EXPERTS, "GPTQ act-order"),
        breadth("Mixtral", quantized.EXPERTS, "fp8 by tensor"),
        ("Qwen3Moe", quantized.EXPERTS, "AWQ"),
        breadth("Qwen3Moe", quantized.EXPERTS, "fp8 by block"),
        breadth("Qwen3Moe", quantized.EXPERTS, "MXFP4"),
    ],
)
def test_fused_transposed_and_expert_layers(tmp_path, caplog, family, shape, name):
    directory, twin = quantized.write(tmp_path, FORMATS[name], family, **shape)
    ranks = Ranks(directory, 3, kernels="tuned", **EXACT)
    assert_matches(ranks, expected_logprobs(twin))
    assert sum(weight.layout is None for weight in ranks.shards[0].model.weights) <= 4  # tables and routers
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "phalanx" in record.name]


@pytest.mark.models
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("DeepseekV3", "fp8 by block"),
        ("DeepseekV3", "W4A16 asymmetric"),
        ("Glm4Moe", "fp8 by channel"),
        ("Qwen3Next", "fp8 by block"),
        ("Qwen3_5Moe", "GPTQ"),
        ("Mistral3 of Ministral", "fp8 by tensor"),
        ("Gemma4Text", "AWQ"),
    ],
)
def test_newer_families_in_the_formats_that_they_are_published_in(tmp_path, case, name):
    sizes = {"kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 32, "qk_nope_head_dim": 26, "qk_rope_head_dim": 32}
    sizes |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "hidden_size_per_layer_input": 64}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16}
    sizes |= {"linear_value_head_dim": 32, "global_head_dim": 32, "num_key_value_heads": 8}
    fields = CASES[case] | {key: value for key, value in sizes.items() if key in CASES[case]}
    fields |= {"head_dim": 16, "rope_parameters": None} if "Qwen" in case else {"head_dim": 16} if "Glm" in case else {}
    fields |= {"num_hidden_layers": 2, "full_attention_interval": 2} if "Qwen" in case else {}
    directory, twin = quantized.write(tmp_path, FORMATS[name], case.split()[0], **fields)
    for num_shard in (1, 3):
        assert_matches(Ranks(directory, num_shard, kernels="tuned", **EXACT), expected_logprobs(twin))


@pytest.mark.models
@pytest.mark.parametrize(("family", "method"), [("Qwen3Moe", "fp8"), ("Qwen3Moe", "mxfp4"), ("GptOss", "mxfp4")])
def test_stacked_experts(tmp_path, family, method):
    checkpoints.write(tmp_path, family, **quantized.SHAPE | quantized.EXPERTS)
    for name in ("twin", "quantized"):
        checkpoints.load_reference(tmp_path).save_pretrained(tmp_path / name, save_original_format=False)
    dense, stored = {}, {}
    for name, weight in load_file(tmp_path / "twin/model.safetensors").items():
        weight = weight.mT if family == "GptOss" and weight.dim() == 3 else weight
        if weight.dim() == 3 and method == "fp8":
            tensors, dense[name] = quantized.fp8_blocks(weight / 2)
            stored |= {name + suffix.removeprefix("weight"): tensor for suffix, tensor in tensors.items()}
        elif weight.dim() == 3:
            blocks = torch.randint(256, (*weight.shape[:2], weight.shape[2] // 32, 16), dtype=torch.uint8)
            exponents = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
            transposed = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
            dense[name] = transposed if family == "GptOss" else transposed.mT.contiguous()
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
    quantized.edit_tensors(tmp_path / "twin", lambda tensors: tensors.update(dense))
    quantized.edit_tensors(tmp_path / "quantized", lambda each: (list(map(each.pop, dense)), each.update(stored)))
    config = {"quant_method": method, "weight_block_size": [16, 64]}
    checkpoints.edit_config(tmp_path / "quantized", quantization_config=config)
    expected = expected_logprobs(tmp_path / "twin")
    for num_shard in (1, 2, 3):
        assert_matches(Ranks(tmp_path / "quantized", num_shard, **EXACT), expected)


@pytest.mark.models
def test_a_quantized_embedding_and_head(tmp_path):
    form = FORMATS["W8A16"]
    directory, twin = quantized.write(tmp_path, form)
    for layer in ("model.embed_tokens", "lm_head"):
        tensors, dense = form.quantize(layer, load_file(twin / "model.safetensors")[f"{layer}.weight"])
        stored = {f"{layer}.{suffix}": tensor for suffix, tensor in tensors.items()}
        quantized.edit_tensors(
            directory, lambda each, layer=layer, stored=stored: (each.pop(f"{layer}.weight"), each.update(stored))
        )
        quantized.edit_tensors(twin, lambda each, layer=layer, dense=dense: each.update({f"{layer}.weight": dense}))
    assert_matches(Ranks(directory, 2, **EXACT), expected_logprobs(twin))


@pytest.mark.parametrize("name", ["GPTQ act-order", breadth("mixed")])
def test_an_adapter_on_top_matches_peft(written, tmp_path, name):
    directory, twin = written(name)
    adapter = adapters.write_adapter(twin, tmp_path, **adapters.EVERYWHERE)
    expected = checkpoints.reference_logprobs(adapters.load_adapted(twin, adapter), PROMPT)[:-1]
    ranks = Ranks(directory, 2, adapters=[("adapter", adapter)], **EXACT)
    assert_close(prompt_logprobs(ranks, adapter=1), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ["AWQ", breadth("FP8 dynamic"), breadth("W4A16 act-order")])
def test_the_transformers_backend_keeps_its_linear_layers_quantized(tmp_path, name):
    directory, twin = quantized.write(tmp_path, FORMATS[name], "Granite", head_dim=None, attention_bias=True)
    ranks = Ranks(directory, **EXACT)
    assert_matches(ranks, expected_logprobs(twin))
    weights = ranks.shards[0].model.weights
    assert sum(weight.layout is None for weight in weights) == 1
    rest = 4 * (301 * 128 + 5 * 128 + 2 * (128 + 32 + 32 + 128))  # the embedding, the norms and the biases
    assert estimate(directory).weight_bytes == pytest.approx(sum(each.nbytes for each in weights) + rest, rel=0.03)


@pytest.mark.parametrize("name", breadth_except(FORMATS, "mixed", "GPTQ act-order"))
def test_the_estimate_is_the_size_that_is_loaded(written, name):
    directory, twin = written(name)
    loaded = sum(weight.nbytes for weight in Ranks(directory, 2, kernels="reference").shards[1].model.weights)
    assert estimate(directory, num_shard=2, rank=1).weight_bytes == pytest.approx(loaded, rel=0.04)
    assert loaded < 0.5 * estimate(twin, num_shard=2, rank=1).weight_bytes


@pytest.mark.parametrize("quantize", ["int8", "fp8", "int4"])
def test_the_estimate_follows_rounding_at_load(written, quantize):
    _, dense = written("GPTQ act-order")
    weights = Ranks(dense, kernels="reference", quantize=quantize).shards[0].model.weights
    loaded = sum(weight.nbytes for weight in weights)
    assert estimate(dense, quantize=quantize).weight_bytes == pytest.approx(loaded, rel=0.04)


def test_the_format_is_reported_and_so_is_what_is_not_applied(written, caplog):
    caplog.set_level("INFO")
    assert Ranks(written("mixed")[0], kernels="reference").info.dtype == "compressed-tensors-fp8-int4"
    assert "scheme for activations is not applied" in caplog.text
    rounded = Ranks(written("GPTQ")[0], kernels="reference", quantize="int8")
    assert rounded.info.dtype == "gptq-int4+int8"
    assert {(each.layout and each.layout.bits) or each.data.dtype for each in rounded.shards[0].model.weights} == {
        4,
        torch.int8,
    }


@pytest.mark.parametrize(
    ("name", "file", "config"),
    [
        ("GPTQ act-order", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True}),
        ("AWQ", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_checkpoints_have_a_file_of_their_own_and_empty_biases(tmp_path, caplog, name, file, config):
    directory, twin = quantized.write(tmp_path, FORMATS[name])
    checkpoints.edit_config(directory, quantization_config=None)
    (directory / file).write_text(json.dumps(config))
    biases = {"model.layers.0.mlp.down_proj.bias": torch.zeros(128), "model.layers.1.mlp.up_proj.bias": torch.ones(320)}
    quantized.edit_tensors(directory, lambda tensors: tensors.update(biases))
    assert_matches(Ranks(directory, kernels="reference"), expected_logprobs(twin))
    assert "for 1 of the checkpoint's tensors, such as model.layers.1.mlp.up_proj.bias" in caplog.text
