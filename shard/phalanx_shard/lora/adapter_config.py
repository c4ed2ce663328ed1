"""A PEFT adapter's adapter_config.json. Imports no torch, so the launcher can refuse an adapter early."""

import math
import re
from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json

CONFIG_FILE, WEIGHT_FILE = "adapter_config.json", "adapter_model.safetensors"

# Settings under which an adapter is more than two thin matrices beside a layer. PEFT switches on each variant of
# LoRA by a `use_*` or a `*_config`, so those that are yet to come are refused too.
_BEYOND_LORA = re.compile(
    r"modules_to_save|lora_bias|trainable_token_indices|target_parameters|layer_replication|alora_invocation_tokens"
    r"|use_(?!rslora$).*|(?!(eva|megatron|runtime|velora)_).*_config"
)
# The others, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig:
    def __init__(self, name: str, directory: Path) -> None:
        self._name = name
        values = {key: value for key, value in read_json(directory / CONFIG_FILE).items() if value is not None}
        if (kind := values.get("peft_type")) != "LORA":
            raise self.refusal(f"its peft_type is {kind}, and Phalanx runs only LORA")
        if beyond := [key for key, value in values.items() if value and _BEYOND_LORA.fullmatch(key)]:
            raise self.refusal(f"it sets {', '.join(beyond)}, and Phalanx runs only plain LoRA")
        if (start := values.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
            raise self.refusal(f"its init_lora_weights is {start}; have PEFT convert it to plain LoRA when saving")
        self._ranks = self._read_patterns(values, "rank_pattern", "r")
        self._alphas = self._read_patterns(values, "alpha_pattern", "lora_alpha")
        if not all(isinstance(rank, int) and rank > 0 for rank in self._ranks.values()):
            raise self.refusal("r and the values of rank_pattern must be positive integers")
        self._is_stabilized = bool(values.get("use_rslora"))

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = (
            next(value for pattern, value in patterns.items() if pattern.fullmatch(module))
            for patterns in (self._ranks, self._alphas)
        )
        return rank, alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def refusal(self, cause: str) -> FatalError:
        return FatalError(f"the adapter {self._name} cannot be used: {cause}")

    def _read_patterns(self, values: dict[str, Any], key: str, default_key: str) -> dict[re.Pattern[str], Any]:
        """Each matches the end of a module's name, from a dot on. The last is the default, and matches any."""
        try:
            patterns = {re.compile(rf"(.*\.)?({end})"): value for end, value in values.get(key, {}).items()}
        except (AttributeError, re.error) as error:
            raise self.refusal(f"{key} must map regular expressions to numbers") from error
        patterns[re.compile(".*", re.DOTALL)] = values.get(default_key, 8)
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in patterns.values()):
            raise self.refusal(f"{default_key} and the values of {key} must be numbers")
        return patterns
