"""A checkpoint's config.json, with its defaults filled in and its spellings made one. Imports no torch."""

from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_shard.models import FAMILIES

# Each type of rotary scaling, and the parameters that it cannot do without.
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor",),
}
_STRUCTURED_FIELDS = {"architectures": list, "rope_scaling": dict, "rope_parameters": dict, "quantization_config": dict}


class ModelConfig:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "config.json"
        raw = {key: value for key, value in read_json(self._path).items() if value is not None}
        for key, kind in _STRUCTURED_FIELDS.items():
            if not isinstance(raw.get(key, kind()), kind):
                raise FatalError(f"{self._path}: {key} must be a JSON {'list' if kind is list else 'object'}")
        self.architecture = self._find_architecture(raw)
        self.family = FAMILIES[self.architecture]
        self._values = {**self.family.defaults, **{self.family.spellings.get(key, key): raw[key] for key in raw}}
        if quantization := raw.get("quantization_config"):
            method = quantization.get("quant_method", "an unnamed method")
            raise FatalError(f"{self._path}: the weights are quantized with {method}, which Phalanx cannot read")

        self.vocab_size = self.count("vocab_size")
        self.hidden_size = self.count("hidden_size")
        self.num_layers = self.count("num_hidden_layers")
        self.num_heads = self.count("num_attention_heads")
        self.num_kv_heads = self.count("num_key_value_heads", self.num_heads)
        self.head_size = self.count("head_dim", self.hidden_size // self.num_heads)
        if self.num_heads % self.num_kv_heads:
            raise FatalError(f"{self._path}: num_key_value_heads must divide num_attention_heads")
        self.max_positions = self.count("max_position_embeddings")
        self.rope = self._read_rope()
        self.context_tokens = self._find_context_tokens()

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise FatalError(f"{self._path}: {key} must be a positive integer, not {value!r}")
        return value

    def check_num_shards(self, num_shards: int) -> None:
        if num_shards > self.num_heads:
            raise FatalError(f"--num-shard {num_shards} is more than the model's {self.num_heads} attention heads")

    def _find_architecture(self, raw: dict[str, Any]) -> str:
        declared = raw.get("architectures")
        for architecture, family in FAMILIES.items():
            if architecture in declared if declared else family.model_type == raw.get("model_type"):
                return architecture
        name = ", ".join(map(str, declared)) if declared else raw.get("model_type", "(none declared)")
        raise FatalError(f"the architecture {name} is not supported; Phalanx runs {', '.join(FAMILIES)}")

    def _read_rope(self) -> dict[str, Any]:
        """The rotary parameters as transformers 5 spells them, whichever way the file does."""
        given = self.get("rope_scaling") or self.get("rope_parameters", {})
        rope = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.get("rope_theta"),
            "original_max_position_embeddings": self.get("original_max_position_embeddings", self.max_positions),
            **{key: value for key, value in given.items() if value is not None},
        }
        kind = rope["rope_type"]
        if kind not in _ROPE_TYPES:
            raise FatalError(f"{self._path}: unknown rope scaling {kind!r}; Phalanx knows {', '.join(_ROPE_TYPES)}")
        if missing := [key for key in _ROPE_TYPES[kind] if key not in rope]:
            raise FatalError(f"{self._path}: rope scaling {kind!r} needs {', '.join(missing)}")
        return {"factor": self.max_positions / rope["original_max_position_embeddings"], **rope}

    def _find_context_tokens(self) -> int:
        # Past these lengths, dynamic scaling and LongRoPE change the angles of tokens that are already cached.
        original: int = self.rope["original_max_position_embeddings"]
        if self.rope["rope_type"] == "longrope":
            return original
        if self.rope["rope_type"] == "yarn":
            return max(self.max_positions, int(original * self.rope["factor"]))
        return self.max_positions
