"""llama.cpp's architectures that are built-in families, and transformers' names for their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from phalanx.internal.errors import FatalError


@dataclass(frozen=True)
class GgufArchitecture:
    model_type: str
    outer: Mapping[str, str]  # the layers outside the blocks
    block: str  # a block's name, without its number
    inner: Mapping[str, str]  # a block's layers. {} is an expert's number.
    eps_field: str = "rms_norm_eps"
    # What the converter reorders: RoPE's pairs to lie side by side, or each head's q, k and v to lie apart.
    reordered: Literal["pairs", "heads"] | None = None
    norm_offset: float = 0.0  # which the converter adds to the norms' weights
    fixed: Mapping[str, object] = field(default_factory=dict)  # fields of config.json that no key gives


_LLAMA = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_COMMON = _NORMS | {"attn_output": "self_attn.o_proj", "ffn_down": "mlp.down_proj"}
_BLOCK = _COMMON | {f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"}
_BLOCK |= {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj"}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA = _BLOCK | {"post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
_GEMMA |= {"post_ffw_norm": "post_feedforward_layernorm"}
_PHI3 = _COMMON | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def _experts(name: str, gate: str, up: str, down: str) -> dict[str, str]:
    layers = {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}
    return {"ffn_gate_inp": f"{name}.gate"} | {key: f"{name}.experts.{{}}.{layer}" for key, layer in layers.items()}


def _neox_block(attention: str) -> dict[str, str]:
    layers = {"attn_qkv": f"{attention}.query_key_value", "attn_output": f"{attention}.dense"}
    return _NORMS | layers | {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}


_LAYERS = "model.layers"
_QWEN3_MOE = _BLOCK | _QK_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj")
_NEOX = {"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm", "output": "embed_out"}
_BLOOM = {"token_embd": "word_embeddings", "token_embd_norm": "word_embeddings_layernorm"}
_BLOOM |= {"output_norm": "ln_f", "output": "lm_head"}
_GPT2 = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"}
_GPT2_BLOCK = {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
_GPT2_BLOCK |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}

# Mistral and Mixtral are llama to llama.cpp.
_ARCHITECTURES = {
    "llama": GgufArchitecture(
        "llama", _LLAMA, _LAYERS, _BLOCK | _experts("block_sparse_moe", "w1", "w3", "w2"), reordered="pairs"
    ),
    "qwen2": GgufArchitecture("qwen2", _LLAMA, _LAYERS, _BLOCK),
    "qwen3": GgufArchitecture("qwen3", _LLAMA, _LAYERS, _BLOCK | _QK_NORMS),
    "qwen3moe": GgufArchitecture("qwen3_moe", _LLAMA, _LAYERS, _QWEN3_MOE, fixed={"norm_topk_prob": True}),
    "gemma2": GgufArchitecture("gemma2", _LLAMA, _LAYERS, _GEMMA, norm_offset=1.0, fixed={"sliding_window": 4096}),
    "gemma3": GgufArchitecture("gemma3_text", _LLAMA, _LAYERS, _GEMMA | _QK_NORMS, norm_offset=1.0),
    "phi3": GgufArchitecture("phi3", _LLAMA, _LAYERS, _PHI3),
    "gptneox": GgufArchitecture(
        "gpt_neox", _NEOX, "gpt_neox.layers", _neox_block("attention"), "layer_norm_eps", "heads"
    ),
    "bloom": GgufArchitecture("bloom", _BLOOM, "h", _neox_block("self_attention"), "layer_norm_epsilon", "heads"),
    "gpt2": GgufArchitecture("gpt2", _GPT2, "h", _GPT2_BLOCK, "layer_norm_epsilon"),
}


def find_architecture(name: str, place: object) -> GgufArchitecture:
    if name not in _ARCHITECTURES:
        raise FatalError(f"{place} has the GGUF architecture {name!r}; Phalanx reads {', '.join(_ARCHITECTURES)}")
    return _ARCHITECTURES[name]
