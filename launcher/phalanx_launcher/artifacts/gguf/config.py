"""From a GGUF file's metadata to a config.json. What the file leaves out is what llama.cpp assumes."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from phalanx_launcher.artifacts.gguf.architectures import GgufArchitecture
from phalanx_launcher.artifacts.gguf.header import GgufHeader

logger = logging.getLogger(__name__)

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_OPTIONAL = {
    "attention.sliding_window": ("sliding_window", int),
    "attention.sliding_window_pattern": ("sliding_window_pattern", int),
    "attn_logit_softcapping": ("attn_logit_softcapping", float),
    "final_logit_softcapping": ("final_logit_softcapping", float),
    "expert_count": ("num_experts", int),
    "expert_used_count": ("num_experts_per_tok", int),
    "expert_feed_forward_length": ("moe_intermediate_size", int),
    "rope.freq_base_swa": ("rope_local_base_freq", float),
    "use_parallel_residual": ("use_parallel_residual", bool),
}
_YARN = {
    "rope.scaling.yarn_attn_factor": ("attention_factor", float),
    "rope.scaling.yarn_beta_fast": ("beta_fast", float),
    "rope.scaling.yarn_beta_slow": ("beta_slow", float),
    "rope.scaling.yarn_truncate": ("truncate", bool),
}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}
_WITHOUT_EFFECT = {"vocab_size", "rope.scaling.finetuned", "expert_shared_feed_forward_length"}
# No key has Gemma's attention scale. It goes by the head size, but for the 27B models, known by their blocks.
_GEMMA_27B_BLOCKS = {"gemma2": 46, "gemma3": 62}


class _Keys:
    """Those under the architecture's name."""

    def __init__(self, header: GgufHeader) -> None:
        self.header, self._prefix = header, f"{header.architecture}."
        self._present = {key.removeprefix(self._prefix) for key in header.metadata if key.startswith(self._prefix)}
        self.unread = self._present - _WITHOUT_EFFECT

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.header.get(self._prefix + key, kind, default)

    def positive(self, key: str, default: float | None = None, kind: type = int) -> Any:
        if not 0 < (value := self.get(key, kind, default)) < math.inf:
            self.header.refuse(f"{self._prefix}{key} must be positive, not {value}")
        return value

    def present(self, table: Mapping[str, tuple[str, type]]) -> dict[str, Any]:
        return {name: self.get(key, kind) for key, (name, kind) in table.items() if key in self._present}


def model_config(header: GgufHeader, architecture: GgufArchitecture) -> dict[str, Any]:
    keys, tensors = _Keys(header), header.tensors
    if not keys.get("attention.causal", bool, True) or keys.get("pooling_type", int, 0):
        header.refuse("it is an embedding model, and does not generate text")
    if "token_embd.weight" not in tensors:
        header.refuse("it has no token_embd.weight")
    hidden, heads = keys.positive("embedding_length"), keys.positive("attention.head_count")
    head_size = keys.positive("attention.key_length", hidden // heads)
    if keys.positive("attention.value_length", head_size) != head_size:
        header.refuse("its keys and values differ in length")
    eps_key = "layer_norm_rms_epsilon" if architecture.eps_field == "rms_norm_eps" else "layer_norm_epsilon"
    config = {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.positive("feed_forward_length"),
        "num_hidden_layers": keys.positive("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.positive("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.positive("context_length"),
        architecture.eps_field: keys.positive(f"attention.{eps_key}", kind=float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": None,
        **architecture.fixed,
        **keys.present(_OPTIONAL),
    }
    config |= _rope(keys, head_size, config["max_position_embeddings"])
    if heads % config["num_key_value_heads"]:
        header.refuse(f"its {config['num_key_value_heads']} KV heads do not divide its {heads} heads")
    if header.architecture == "llama":
        config["model_type"] = (
            "mixtral" if config.get("num_experts") else "mistral" if config["sliding_window"] else "llama"
        )
    elif header.architecture == "gpt2":
        config["n_inner"] = config["intermediate_size"]
    elif header.architecture in _GEMMA_27B_BLOCKS:
        is_27b = config["num_hidden_layers"] == _GEMMA_27B_BLOCKS[header.architecture]
        config["query_pre_attn_scalar"] = hidden // heads if is_27b else head_size
    if keys.unread:
        names = ", ".join(f"{header.architecture}.{key}" for key in sorted(keys.unread))
        logger.warning(f"{header.path} has keys that Phalanx does not know: {names}. If they matter, answers are wrong")
    return config


def sampling_defaults(header: GgufHeader) -> dict[str, Any]:
    """As fields of generation_config.json."""
    keys = {f"general.sampling.{key}": name for key, name in _SAMPLING.items()}
    # Seven digits undo the rounding to float32.
    given = {name: round(header.get(key, float), 7) for key, name in keys.items() if key in header.metadata}
    return given | {"do_sample": bool(given.keys() - {"repetition_penalty"})}


def _rope(keys: _Keys, head_size: int, positions: int) -> dict[str, Any]:
    header, size = keys.header, keys.positive("rope.dimension_count", head_size)
    if size % 2 or size > head_size or (size < head_size and header.architecture == "llama"):
        header.refuse(f"RoPE over {size} of a head's {head_size} dimensions is not supported")
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0)) or 1.0
    original = keys.positive("rope.scaling.original_context_length", positions)
    magnitude = keys.positive("rope.scaling.attn_factor", 1.0, float)
    divisors = {name: header.read_floats(name) for name in ROPE_TENSORS if name in header.tensors}
    if kind not in ("none", "linear", "yarn", "longrope"):
        header.refuse(f"it has the unknown RoPE scaling {kind!r}")
    if any(len(each) != size // 2 or not min(each) > 0 for each in divisors.values()):
        header.refuse(f"its RoPE factors must be {size // 2} positive numbers")

    scaling: dict[str, Any] = {"rope_type": "linear", "factor": 1.0 if kind == "none" else factor}
    if kind == "yarn":
        if divisors:
            header.refuse("it has both YaRN and RoPE factors")
        scaling = {"rope_type": "yarn", "factor": factor, **keys.present(_YARN)}
        scaling["attention_factor"] = magnitude * scaling.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    elif divisors or magnitude != 1:
        # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE with one set of factors.
        always = divisors.get(ROPE_TENSORS[0], [1.0] * (size // 2))
        short, long = ([scaling["factor"] * x for x in divisors.get(name, always)] for name in ROPE_TENSORS[1:])
        scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": magnitude}
        original = positions if short == long else original
    return {
        "rope_theta": keys.positive("rope.freq_base", 10000.0, float),
        "partial_rotary_factor": (size + 0.5) / head_size if size < head_size else 1.0,  # the product is rounded down
        "original_max_position_embeddings": original,
        "rope_scaling": scaling,
    }
