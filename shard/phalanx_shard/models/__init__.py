"""The table of model families. It imports no torch, so the launcher can refuse a model before downloading it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    module: str  # in this package, with a function `build(rank) -> Decoder`
    model_type: str
    defaults: Mapping[str, Any]  # what transformers assumes for fields that a config leaves out
    spellings: Mapping[str, str] = field(default_factory=dict)  # the family's name for a field -> the usual one


FAMILIES = {
    "LlamaForCausalLM": Family(
        "llama",
        "llama",
        defaults={
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
        },
    ),
    "GPT2LMHeadModel": Family(
        "gpt2",
        "gpt2",
        defaults={
            "vocab_size": 50257,
            "hidden_size": 768,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "max_position_embeddings": 1024,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": True,
            "tie_word_embeddings": True,
        },
        spellings={
            "n_embd": "hidden_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
        },
    ),
}
