"""The registry of model families. It imports no torch, so the launcher can refuse a model before downloading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    module: str  # in this package, with a function `build(loader) -> Decoder`
    model_type: str
    defaults: Mapping[str, Any]  # what transformers assumes for fields that a config leaves out
    aliases: Mapping[str, str] = field(default_factory=dict)  # the family's name for a field -> the usual one
    # By field, the values that it may have. For any other, the config alone shows that the model cannot be run.
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    other_types: Sequence[str] = ()  # of models that are the same but for their sizes
    # If a wrapper: the model types that its text_config may have, each with its defaults. The first is assumed.
    text_types: Sequence[str] = ()
    image_layout: str = ""  # if it takes images: which of `vision.towers` it has


def shape(vocab: int, hidden: int, inner: int | None, layers: int, heads: int, positions: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
    }


def _yarn(factor: float, original: int, **others: Any) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **others}


_LLAMA = shape(32000, 4096, 11008, 32, 32, 2048) | {"hidden_act": "silu", "rms_norm_eps": 1e-6}
_SMOLVLM = _LLAMA | {"rms_norm_eps": 1e-5, "tie_word_embeddings": False}
_MISTRAL = _LLAMA | shape(32000, 4096, 14336, 32, 32, 131072) | {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN2 = _LLAMA | shape(151936, 4096, 22016, 32, 32, 32768)
_QWEN2 |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_VL = _LLAMA | shape(151936, 4096, 22016, 32, 32, 128000) | {"num_key_value_heads": 32, "head_dim": 128}
_QWEN3_VL |= {"rope_theta": 5e5, "deepstack_visual_indexes": (8, 16, 24)}
_MIXTRAL = _MISTRAL | {"num_experts": 8, "num_experts_per_tok": 2, "sliding_window": None}
_MIXTRAL |= {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN3_MOE = _LLAMA | shape(151936, 2048, 6144, 24, 32, 32768) | {"num_key_value_heads": 4, "sliding_window": 4096}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1}
_HYBRID = _LLAMA | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
_HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_HYBRID_MOE = _HYBRID | {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_QWEN3_NEXT = _HYBRID_MOE | shape(151936, 2048, 5632, 48, 16, 32768) | {"num_experts": 512, "num_experts_per_tok": 10}
_QWEN3_NEXT |= {"decoder_sparse_step": 1, "norm_topk_prob": True}
_QWEN3_5 = _HYBRID | shape(248320, 4096, 12288, 32, 16, 32768) | {"num_key_value_heads": 4}
_QWEN3_5_MOE = _HYBRID_MOE | shape(248320, 2048, None, 40, 16, 32768) | {"num_experts": 256, "num_experts_per_tok": 8}
_QWEN3_5_MOE |= {"decoder_sparse_step": 1, "norm_topk_prob": True}
_MISTRAL_SMALL = _MISTRAL | shape(131072, 5120, 32768, 40, 32, 131072) | {"head_dim": 128, "rms_norm_eps": 1e-5}
_MISTRAL_SMALL |= {"sliding_window": None, "rope_theta": 1e9, "tie_word_embeddings": True}
_MINISTRAL3 = _MISTRAL | shape(131072, 4096, 14336, 34, 32, 262144) | {"head_dim": 128, "rms_norm_eps": 1e-5}
_MINISTRAL3 |= {"sliding_window": None, "rope_theta": 1e6}
_MINISTRAL3["rope_parameters"] = _yarn(16, 16384, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
_GPT_OSS = _LLAMA | shape(201088, 2880, 2880, 36, 64, 131072) | {"num_key_value_heads": 8, "head_dim": 64}
_GPT_OSS |= {"num_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "attention_bias": True}
_GPT_OSS |= {"rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "rope_parameters": _yarn(32, 4096, truncate=False)}
_SIGMOID_MOE = _LLAMA | {"num_experts_per_tok": 8, "n_shared_experts": 1, "norm_topk_prob": True}
_DEEPSEEK = _SIGMOID_MOE | shape(129280, 7168, 18432, 61, 128, 4096) | {"moe_intermediate_size": 2048}
_DEEPSEEK |= {"num_experts": 256, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_DEEPSEEK |= {"first_k_dense_replace": 3, "kv_lora_rank": 512, "q_lora_rank": 1536, "rope_interleave": True}
_DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_GLM4_MOE = _SIGMOID_MOE | shape(151552, 4096, 10944, 46, 96, 131072) | {"num_key_value_heads": 8}
_GLM4_MOE |= {"num_experts": 128, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0}
_GLM4_MOE |= {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
_PHI3 = _LLAMA | shape(32064, 3072, 8192, 32, 32, 4096) | {"rms_norm_eps": 1e-5}
_GEMMA = _LLAMA | shape(256000, 2304, 9216, 26, 8, 8192) | {"num_key_value_heads": 4, "head_dim": 256}
_GEMMA |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA |= {"tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
_GEMMA3 |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_GEMMA4 = _GEMMA | shape(262144, 2304, 9216, 30, 8, 131072) | {"sliding_window": 512, "global_head_dim": 512}
_GEMMA4 |= {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256}
_GEMMA4["rope_parameters"] = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
}
_NEOX = shape(50432, 6144, 24576, 44, 64, 2048) | {"hidden_act": "gelu", "layer_norm_eps": 1e-5}
_NEOX |= {"partial_rotary_factor": 0.25, "use_parallel_residual": True, "attention_bias": True}
_GPT2 = shape(50257, 768, None, 12, 12, 1024) | {"activation_function": "gelu_new", "scale_attn_weights": True}
_GPT2 |= {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
# BLOOM's config names no context. This is the one that it was trained with.
_BLOOM = shape(250880, 64, None, 2, 8, 2048) | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}

_NEOX_NAMES = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}
_EXPERT_NAMES = {"num_local_experts": "num_experts"}
_ROUTED_NAMES = _EXPERT_NAMES | {"n_routed_experts": "num_experts"}
_SHORT_NAMES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
_GPT2_NAMES = _SHORT_NAMES | {"n_embd": "hidden_size", "n_positions": "max_position_embeddings"}

_CAUSAL = {"use_bidirectional_attention": (False, "vision")}
_GATED = {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")}
_SWIGLU = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
_SIGMOID_ROUTER = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
_MISTRALS = ("mistral", "ministral", "ministral3")

FAMILIES = {
    "LlamaForCausalLM": Family("llama", "llama", _LLAMA),
    "Idefics3ForConditionalGeneration": Family(
        "llama", "idefics3", _SMOLVLM, text_types=["llama"], image_layout="tiles"
    ),
    "SmolVLMForConditionalGeneration": Family("llama", "smolvlm", _SMOLVLM, text_types=["llama"], image_layout="tiles"),
    "MistralForCausalLM": Family("mistral", "mistral", _MISTRAL),
    "MinistralForCausalLM": Family("mistral", "ministral", _MISTRAL),
    "Ministral3ForCausalLM": Family("mistral", "ministral3", _MINISTRAL3),
    "Mistral3ForConditionalGeneration": Family("mistral", "mistral3", _MISTRAL_SMALL, text_types=_MISTRALS),
    "MixtralForCausalLM": Family("mixtral", "mixtral", _MIXTRAL, _EXPERT_NAMES),
    "Qwen2ForCausalLM": Family("qwen2", "qwen2", _QWEN2),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3", _QWEN2 | {"head_dim": 128}),
    "Qwen3VLForConditionalGeneration": Family("qwen3", "qwen3_vl", _QWEN3_VL, image_layout="grid"),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", "qwen3_moe", _QWEN3_MOE, _EXPERT_NAMES),
    "Qwen3NextForCausalLM": Family("qwen3_next", "qwen3_next", _QWEN3_NEXT, _EXPERT_NAMES),
    "Qwen3_5ForCausalLM": Family("qwen3_5", "qwen3_5_text", _QWEN3_5, choices=_GATED),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", "qwen3_5", _QWEN3_5, choices=_GATED, image_layout="grid"),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5", "qwen3_5_moe_text", _QWEN3_5_MOE, _EXPERT_NAMES, _GATED),
    "Qwen3_5MoeForConditionalGeneration": Family(
        "qwen3_5", "qwen3_5_moe", _QWEN3_5_MOE, _EXPERT_NAMES, _GATED, image_layout="grid"
    ),
    "GptOssForCausalLM": Family("gpt_oss", "gpt_oss", _GPT_OSS, _EXPERT_NAMES, _SWIGLU),
    "DeepseekV3ForCausalLM": Family(
        "deepseek_v3", "deepseek_v3", _DEEPSEEK, _ROUTED_NAMES, _SIGMOID_ROUTER, ["kimi_k2"]
    ),
    "Glm4MoeForCausalLM": Family("glm4_moe", "glm4_moe", _GLM4_MOE, _ROUTED_NAMES, _SIGMOID_ROUTER),
    "Gemma2ForCausalLM": Family("gemma2", "gemma2", _GEMMA2, choices=_CAUSAL),
    "Gemma3ForCausalLM": Family("gemma3", "gemma3_text", _GEMMA3, choices=_CAUSAL),
    "Gemma3ForConditionalGeneration": Family("gemma3", "gemma3", _GEMMA3, choices=_CAUSAL, image_layout="square"),
    "Gemma4ForCausalLM": Family("gemma4", "gemma4_text", _GEMMA4, choices=_CAUSAL),
    "Gemma4ForConditionalGeneration": Family("gemma4", "gemma4", _GEMMA4, choices=_CAUSAL),
    "Phi3ForCausalLM": Family("phi3", "phi3", _PHI3 | {"original_max_position_embeddings": 4096}),
    "GPTNeoXForCausalLM": Family("gpt_neox", "gpt_neox", _NEOX, _NEOX_NAMES),
    "BloomForCausalLM": Family("bloom", "bloom", _BLOOM, _SHORT_NAMES | {"n_embed": "hidden_size"}),
    "GPT2LMHeadModel": Family("gpt2", "gpt2", _GPT2, _GPT2_NAMES),
}
OLDER_NAMES = {"LLaMAForCausalLM": "LlamaForCausalLM", "BloomModel": "BloomForCausalLM"}
