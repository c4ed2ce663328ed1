"""Published models' configurations, built at full size on the meta device beside transformers' own."""

import json
import math

import pytest
import torch
import transformers

from phalanx.internal.cache_groups import Group
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader.building import build_model
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.trial_build import StackedExperts
from phalanx_shard.loader.weight_loader import WeightLoader

pytestmark = pytest.mark.models

FULL, STATE = Group(), Group(is_recurrent=True)
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
LATENT = {"rope_scaling": YARN, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
KIMI = {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
KIMI |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
QWEN = {"hidden_size": 3072, "num_hidden_layers": 48, "num_attention_heads": 32, "linear_num_value_heads": 64}
QWEN |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024, "attn_output_gate": True}
GEMMA = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "sliding_window": 1024}
GEMMA |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4, "global_head_dim": 512}
GEMMA |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
# Its model type, where its config.json differs from that type's defaults, its billions of parameters without any
# vision tower or prediction layer, its cache groups, and the bytes that a token takes in them in bfloat16.
MODELS = {
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, 20.9, [FULL, Group(128)], 49152),
    "DeepSeek-V3.1": ("deepseek_v3", LATENT, 671, [FULL], 70272),
    "Kimi-K2": ("deepseek_v3", LATENT | KIMI, 1026, [FULL], 70272),
    "GLM-4.5-Air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}, 106.9, [FULL], 188416),
    "Qwen3-Next-80B": ("qwen3_next", {"intermediate_size": 5120, "rope_scaling": None}, 79.7, [FULL, STATE], 24576),
    "Qwen3.5-122B": ("qwen3_5_moe_text", QWEN, 122.1, [FULL, STATE], 24576),
    "gemma-4-31B": ("gemma4_text", GEMMA, 30.7, [FULL, *[Group(1024)] * 10], 901120),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_reads_exactly_the_tensors_of_transformers_model(tmp_path, name):
    model_type, fields, billions, groups, token_bytes = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
    weights, kernels = StackedExperts(torch.bfloat16), ReferenceKernels(torch.device("meta"), torch.bfloat16)
    ours = build_model(WeightLoader(ModelConfig(tmp_path), weights, kernels, ProcessGroup(), torch.bfloat16))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    expected = {key: tuple(tensor.shape) for key, tensor in theirs.state_dict().items()}
    if theirs.config.tie_word_embeddings:
        del expected["lm_head.weight"]
    assert weights.shapes == expected
    assert sum(map(math.prod, expected.values())) == pytest.approx(billions * 1e9, rel=2e-3)
    assert (ours.cache.groups, ours.cache.allocate(1, torch.bfloat16) // 32) == (groups, token_bytes)
