"""The registry of model families. It imports no torch, so the launcher can refuse a model before downloading it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    module: str  # in this package, with a function `build(loader) -> Decoder`
    model_type: str
    defaults: Mapping[str, Any]  # what transformers assumes for fields that a config leaves out
    aliases: Mapping[str, str] = field(default_factory=dict)  # the family's name for a field -> the usual one


def _shape(vocab: int, hidden: int, inner: int | None, layers: int, heads: int, positions: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
    }


_LLAMA = _shape(32000, 4096, 11008, 32, 32, 2048) | {"hidden_act": "silu", "rms_norm_eps": 1e-6}
_MISTRAL = _LLAMA | _shape(32000, 4096, 14336, 32, 32, 131072) | {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN2 = _LLAMA | _shape(151936, 4096, 22016, 32, 32, 32768)
_QWEN2 |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MIXTRAL = _MISTRAL | {"num_experts": 8, "num_experts_per_tok": 2, "sliding_window": None}
_MIXTRAL |= {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN3_MOE = _LLAMA | _shape(151936, 2048, 6144, 24, 32, 32768) | {"num_key_value_heads": 4, "sliding_window": 4096}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1}
_PHI3 = _LLAMA | _shape(32064, 3072, 8192, 32, 32, 4096) | {"rms_norm_eps": 1e-5}
_GEMMA = _LLAMA | _shape(256000, 2304, 9216, 26, 8, 8192) | {"num_key_value_heads": 4, "head_dim": 256}
_GEMMA |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA |= {"tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
_GEMMA3 |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_NEOX = _shape(50432, 6144, 24576, 44, 64, 2048) | {"hidden_act": "gelu", "layer_norm_eps": 1e-5}
_NEOX |= {"partial_rotary_factor": 0.25, "use_parallel_residual": True, "attention_bias": True}
_GPT2 = _shape(50257, 768, None, 12, 12, 1024) | {"activation_function": "gelu_new", "scale_attn_weights": True}
_GPT2 |= {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
# BLOOM's config names no context. This is the one that it was trained with.
_BLOOM = _shape(250880, 64, None, 2, 8, 2048) | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}

_NEOX_NAMES = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}
_EXPERT_NAMES = {"num_local_experts": "num_experts"}
_SHORT_NAMES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
_GPT2_NAMES = _SHORT_NAMES | {"n_embd": "hidden_size", "n_positions": "max_position_embeddings"}

FAMILIES = {
    "LlamaForCausalLM": Family("llama", "llama", _LLAMA),
    "MistralForCausalLM": Family("mistral", "mistral", _MISTRAL),
    "MixtralForCausalLM": Family("mixtral", "mixtral", _MIXTRAL, _EXPERT_NAMES),
    "Qwen2ForCausalLM": Family("qwen2", "qwen2", _QWEN2),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3", _QWEN2 | {"head_dim": 128}),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", "qwen3_moe", _QWEN3_MOE, _EXPERT_NAMES),
    "Gemma2ForCausalLM": Family("gemma2", "gemma2", _GEMMA2),
    "Gemma3ForCausalLM": Family("gemma3", "gemma3_text", _GEMMA3),
    "Gemma3ForConditionalGeneration": Family("gemma3", "gemma3", _GEMMA3),
    "Phi3ForCausalLM": Family("phi3", "phi3", _PHI3 | {"original_max_position_embeddings": 4096}),
    "GPTNeoXForCausalLM": Family("gpt_neox", "gpt_neox", _NEOX, _NEOX_NAMES),
    "BloomForCausalLM": Family("bloom", "bloom", _BLOOM, _SHORT_NAMES | {"n_embed": "hidden_size"}),
    "GPT2LMHeadModel": Family("gpt2", "gpt2", _GPT2, _GPT2_NAMES),
}
OLDER_NAMES = {"LLaMAForCausalLM": "LlamaForCausalLM", "BloomModel": "BloomForCausalLM"}
