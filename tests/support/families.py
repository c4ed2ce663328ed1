"""A tiny configuration of every built-in family, with awkward sizes."""

from tests.support import checkpoints

# The prompt is five windows long, and three times the original context.
WINDOW = {"sliding_window": 40}
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 500.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.5],
    "long_factor": [1.5, 4.0, 9.0],
    "rope_theta": 500.0,
}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = WINDOW | {"query_pre_attn_scalar": 7, "tie_word_embeddings": True}
GEMMA3 = GEMMA | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}

# By the name of its config class: what to change in `checkpoints.SHAPE`.
CASES = {
    "Llama": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "Llama biased": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "Mistral": WINDOW,
    "Mistral without a window": {"sliding_window": None},
    "Mixtral": WINDOW | checkpoints.EXPERTS,
    "Qwen2": QWEN_WINDOW | {"rope_parameters": YARN},
    "Qwen3": QWEN_WINDOW | {"rope_parameters": YARN},
    "Qwen3Moe": QWEN_WINDOW | checkpoints.EXPERTS | {"norm_topk_prob": True},
    "Qwen3Moe partly dense": checkpoints.EXPERTS
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "Gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma3Text": GEMMA3,
    "Gemma3": GEMMA3
    | {"outer": {"mm_tokens_per_image": 64}, "tie_word_embeddings": False},  # which does not count in a text_config
    "Phi3": WINDOW
    | ORIGINAL
    | {"hidden_size": 108, "head_dim": None, "partial_rotary_factor": 0.5, "rope_parameters": LONGROPE},
    "GPTNeoX": NO_GROUPS | {"hidden_size": 72, "rotary_pct": 0.5},
    "GPTNeoX in series": NO_GROUPS | {"hidden_size": 72, "use_parallel_residual": False, "attention_bias": False},
    "Bloom": NO_GROUPS | {"tie_word_embeddings": True, "max_position_embeddings": None},
    "GPT2": NO_GROUPS | {"tie_word_embeddings": True},
    "GPT2 unusual": NO_GROUPS | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": 7},
}

# Five key heads, so that 2 and 3 shards get unequal shares.
DELTA = {"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_key_head_dim": 6, "linear_value_head_dim": 19}
DELTA |= {"head_dim": 12, "partial_rotary_factor": 0.5, "num_hidden_layers": 5}
# With less, a head whose output is near 0 by chance makes even transformers move by 6e-3 for a last bit of the weights.
DELTA |= {"rms_norm_eps": 0.03}
HYBRID_MOE = DELTA | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 23}
HYBRID_MOE |= {"shared_expert_intermediate_size": 31, "num_hidden_layers": 3, "full_attention_interval": 2}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]}
SIGMOID_MOE = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
SIGMOID_MOE |= {"moe_intermediate_size": 23, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = SIGMOID_MOE | {"kv_lora_rank": 21, "q_lora_rank": 17, "num_key_value_heads": 9, "head_dim": None}
LATENT |= {"qk_nope_head_dim": 7, "qk_rope_head_dim": 6, "v_head_dim": 11}
MINISTRAL3 = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}}
GEMMA4 = WINDOW | {"num_hidden_layers": 5, "global_head_dim": 18, "tie_word_embeddings": True}
GEMMA4 |= {"layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2]}
GEMMA4 |= {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 7, "pad_token_id": 0}
NEWER_CASES = {
    "Qwen3Next": HYBRID_MOE | {"mlp_only_layers": [1], "linear_conv_kernel_dim": 3, "norm_topk_prob": False},
    "Qwen3_5Text": DELTA | {"rope_parameters": MROPE, "full_attention_interval": 2},
    "Qwen3_5": DELTA | {"rope_parameters": MROPE},
    "Qwen3_5MoeText": HYBRID_MOE | {"rope_parameters": MROPE, "intermediate_size": None},
    "Qwen3_5Moe": HYBRID_MOE | {"rope_parameters": MROPE, "intermediate_size": None},
    "GptOss": WINDOW
    | {"num_local_experts": 5, "num_experts_per_tok": 3, "num_hidden_layers": 3, "rope_parameters": YARN},
    "DeepseekV3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "DeepseekV3 without a query latent": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "n_group": 1, "topk_group": 1}
    | {"num_attention_heads": 19, "num_key_value_heads": 19},
    "Glm4Moe": SIGMOID_MOE | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True, "norm_topk_prob": False},
    "Idefics3": {"model_type": "llama", "pad_token_id": 0},
    "SmolVLM": {"model_type": "llama", "pad_token_id": 0},
    "Qwen3VL": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 1]}},
    "Ministral": WINDOW | {"layer_types": ["full_attention", "sliding_attention"]},
    "Ministral3": MINISTRAL3,
    "Mistral3": {"model_type": "mistral", "sliding_window": None},
    "Mistral3 of Ministral": MINISTRAL3 | {"model_type": "ministral3"},
    "Gemma4Text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "Gemma4": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 23},
}
CASES |= NEWER_CASES


def write_case(directory, case, **changes):
    return checkpoints.write(directory, case.split()[0], **CASES[case] | changes)
