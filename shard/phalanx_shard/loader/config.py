"""The model config: a checkpoint's config.json, with defaults filled in and aliases resolved. Imports no torch."""

import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import PROCESSOR_FILES, read_json
from phalanx.internal.protocol import WHOLE_TEXT_PREFILL_TOKENS
from phalanx.internal.settings.models import LanguageModelSettings
from phalanx_shard.loader.gguf.index import is_gguf, quantized_format
from phalanx_shard.loader.role import find_role
from phalanx_shard.loader.rope_config import context_limits, read_rope
from phalanx_shard.models import FAMILIES, Family
from phalanx_shard.models.encoder_families import POSITIONS_AFTER_PADDING
from phalanx_shard.models.transformers_backend.config import read_fields, refuse
from phalanx_shard.options import ShardOptions
from phalanx_shard.quantization.methods.detection import find_quantization

_STRUCTURED_FIELDS = {
    "architectures": list,
    "layer_types": list,
    "rope_scaling": dict,
    "rope_parameters": dict,
    "quantization_config": dict,
    "text_config": dict,
    "auto_map": dict,
    "vision_config": dict,
    "per_layer_config": dict,
}
_ATTENTION_TYPES = ("full_attention", "sliding_attention")
# Heads for pre-training, the decoder of an encoder that is used alone, and copies of a shared table.
_OF_OTHER_TASKS = re.compile(r"^(cls|lm_head|vocab_\w+|head|decoder)\.|\bpooler\.|\b(embed_tokens|shared)\.|\.version$")
LINEAR_ATTENTION = "linear_attention"
_DEEPSTACK = "deepstack_visual_indexes"


class ModelConfig:
    def __init__(
        self, directory: Path, wanted_context_tokens: int | None = None, trust_remote_code: bool = False
    ) -> None:
        """The context is what the model has anyway, unless more is wanted and its scaling can stretch to that."""
        self.directory, self.trusts_remote_code = directory, trust_remote_code
        self._path = directory / "config.json"
        raw = self._checked(read_json(self._path))
        role = find_role(directory, raw)
        self.architecture, self.family, self.can_sample, self.has_encoder, self.pooling, self.why_no_pooling = role
        text = self._checked(raw.get("text_config") or {})
        merged = raw | {key: text[key] for key in text if key != "tie_word_embeddings"}  # the head is the outer model's
        self.quantization = find_quantization(self._path, raw)
        stored = self.quantization.name if self.quantization and self.quantization.schemes else None
        self.quantized_format = quantized_format(directory) if is_gguf(directory) else stored
        if self.family is None:
            values = read_fields(directory, raw, self.architecture, trust_remote_code, bool(self.quantization))
        else:
            values = self._with_defaults(self.family, merged, text)
        # A null switches off what the family has by default, such as a window.
        self._values = {key: value for key, value in values.items() if value is not None}
        self.layer_types = self._read_layer_types()

        self.vocab_size = self.count("vocab_size")
        self.hidden_size = self.count("hidden_size")
        self.num_layers = self.stored_layers = self.count("num_hidden_layers")  # a trial may build only the first few
        self.num_heads = self.count("num_attention_heads")
        self.num_kv_heads = self.count("num_key_value_heads", self.num_heads)
        self.head_size = self.count("head_dim", self.hidden_size // self.num_heads)
        self.query_width, self.kv_width = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        if self.num_heads % self.num_kv_heads:
            raise FatalError(f"{self._path}: num_key_value_heads must divide num_attention_heads")
        self.max_shards = 1 if self.family is None else self.num_heads
        if LINEAR_ATTENTION in self.layer_types:
            self._check_linear_attention()
            self.max_shards = min(self.max_shards, self.count("linear_num_key_heads"))
        self.image_layout = self.family.image_layout if self.family else ""
        self.max_positions = self.count("max_position_embeddings")
        self.rope, self.window_rope = read_rope(self._values), read_rope(self._values, for_windows=True)
        usual, longest = context_limits(self.rope, self.max_positions)
        counts_from_padding = self.family is not None and self.family.module in POSITIONS_AFTER_PADDING
        self.first_position = int(self.number("pad_token_id")) + 1 if counts_from_padding else 0
        if self.has_encoder:  # with a decoder too, each has that many positions
            usual = longest = (self.max_positions - self.first_position) * (1 if self.is_encoder else 2)
        self.longest_context_tokens = usual if self.family is None else longest
        self.context_tokens = max(usual, min(wanted_context_tokens or 0, self.longest_context_tokens))

    @property
    def is_encoder(self) -> bool:
        return self.has_encoder and not self.can_sample

    @property
    def decoder_start_ids(self) -> list[int]:
        """A first token that is forced counts as one."""
        if not self.has_encoder or self.is_encoder:
            return []
        given = self._values | read_json(self.directory / "generation_config.json", optional=True)
        ids = [given.get("decoder_start_token_id") or 0, given.get("forced_bos_token_id")]
        if not all(each is None or (isinstance(each, int) and 0 <= each < self.vocab_size) for each in ids):
            raise FatalError(f"{self.directory}: decoder_start_token_id and forced_bos_token_id must be token ids")
        return [each for each in ids if each is not None]

    def prefill_tokens(self, options: ShardOptions) -> int:
        """The most prompt tokens in a step, in which one text that cannot be cut may exceed the budget."""
        if not self.has_encoder and self.pooling is None:
            return options.prefill_tokens
        is_cut = not self.has_encoder and self.pooling is not None and self.pooling.reads_only_last_token
        budget = options.max_batch_prefill_tokens or WHOLE_TEXT_PREFILL_TOKENS[options.device]
        return budget + (0 if is_cut else self.context_tokens)

    @staticmethod
    def of(options: ShardOptions) -> "ModelConfig":
        return ModelConfig(options.model_path, options.max_total_tokens, options.trust_remote_code)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise FatalError(f"{self._path}: {key} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise FatalError(f"{self._path}: {key} must be a number of at least 0, not {value!r}")
        return float(value)

    def window(self, layer: int, slides: bool) -> int:
        """A block's window, or 0. `slides` is the family's own rule, for a config that lists no layer types."""
        if types := self.get("layer_types"):
            slides = types[layer] == "sliding_attention"
        return self.count("sliding_window") if slides and self.get("sliding_window") else 0

    def check_num_shards(self, num_shards: int) -> None:
        if self.family is None and num_shards > 1:
            raise FatalError(f"{self.architecture} runs through transformers, which needs --num-shard 1")
        if num_shards > self.max_shards:
            heads = "attention heads" if self.max_shards == self.num_heads else "key heads of linear attention"
            raise FatalError(f"--num-shard {num_shards} is more than the model's {self.max_shards} {heads}")

    def check_options(self, options: LanguageModelSettings) -> None:
        """Refuses flags that only a built-in decoder can honour."""
        if self.family is None and options.lora_adapters:
            raise FatalError(f"{self.architecture} runs through transformers, which does not go with --lora-adapters")
        speculates = options.speculate and not self.can_sample
        given = {"lora-adapters": options.lora_adapters, "draft-model": options.draft_model, "speculate": speculates}
        if (self.has_encoder or not self.can_sample) and (flags := [flag for flag, value in given.items() if value]):
            raise FatalError(f"{self.architecture} is not a decoder that generates text, which --{flags[0]} needs")

    def has_no_use_for(self, tensor: str) -> bool:
        """Checkpoints store multi-token prediction layers after the last block, and keys of blocks that borrow."""
        if self.has_encoder or self.pooling is not None:
            return bool(_OF_OTHER_TASKS.search(tensor))
        if (layer := re.search(r"\blayers\.(\d+)\.(self_attn\.[kv]_)?", tensor)) is None:
            return False
        if int(layer[1]) >= self.num_layers:
            return bool(self.get("num_nextn_predict_layers") or self.get("num_mtp_layers"))
        return bool(layer[2]) and int(layer[1]) >= self.num_layers - self.get("num_kv_shared_layers", 0)

    def why_no_images(self, max_images: int) -> str:
        """Empty if it takes them."""
        if not self.image_layout:
            return (
                "Phalanx has only the text model of this family"
                if self.get("vision_config")
                else "this model takes only text"
            )
        if not max_images:
            return "this server takes none (--max-images 0)"
        if not any((self.directory / name).exists() for name in PROCESSOR_FILES):
            return f"this checkpoint has no {PROCESSOR_FILES[0]}"
        return "" if find_spec("transformers") else "images need Phalanx's extra `transformers`, which is not installed"

    @property
    def image_feature_width(self) -> int:
        """An image token's embedding, and in a family with DeepStack, what each of the first blocks gets added."""
        usual = self.family.defaults.get(_DEEPSTACK, ()) if self.family else ()
        return self.hidden_size * (1 + len(usual and self.get("vision_config", {}).get(_DEEPSTACK, usual)))

    def check_can_draft(self) -> None:
        if self.has_encoder or not self.can_sample:
            raise FatalError(f"{self.architecture} is not a decoder that generates text")
        if LINEAR_ATTENTION in self.layer_types:
            raise FatalError(
                f"{self.architecture} has recurrent layers, which cannot take back a guess; use --speculate"
            )

    def _with_defaults(self, family: Family, given: dict[str, Any], text: dict[str, Any]) -> dict[str, Any]:
        defaults = dict(family.defaults)
        if family.text_types and text:
            if (text_type := text.get("model_type") or family.text_types[0]) not in family.text_types:
                refuse(self.architecture, f"its text model is {text_type}, and not {' or '.join(family.text_types)}")
            [inner] = (each for each in FAMILIES.values() if each.model_type == text_type)
            defaults = {**inner.defaults, "tie_word_embeddings": defaults["tie_word_embeddings"]}
        for key, choices in {"is_causal": (True,), **family.choices}.items():
            if given.get(key) not in (None, *choices):
                refuse(self.architecture, f"{key} is {given[key]!r}, and not {' or '.join(map(repr, choices))}")
        return defaults | {family.aliases.get(key, key): value for key, value in given.items()}

    def _checked(self, raw: dict[str, Any]) -> dict[str, Any]:
        for key, kind in _STRUCTURED_FIELDS.items():
            if not isinstance(raw.get(key), kind | None):
                raise FatalError(f"{self._path}: {key} must be a JSON {'list' if kind is list else 'object'}")
        return raw

    def _read_layer_types(self) -> list[str]:
        """Where the config lists none, a sliding layer counts as full here; see `window`."""
        types, is_hybrid = (
            self.get("layer_types", []),
            bool(self.family and "linear_key_head_dim" in self.family.defaults),
        )
        known = ("full_attention", LINEAR_ATTENTION) if is_hybrid else _ATTENTION_TYPES
        if others := {str(kind) for kind in types if kind not in known}:
            refuse(self.architecture, f"it has {', '.join(sorted(others))} layers")
        num_layers = self.count("num_hidden_layers")
        if 0 < len(types) < num_layers:
            raise FatalError(f"{self._path}: layer_types must have an entry for each of {num_layers} layers")
        interval = self.count("full_attention_interval") if is_hybrid and not types else 1
        usual = [LINEAR_ATTENTION if (index + 1) % interval else "full_attention" for index in range(num_layers)]
        return list(types[:num_layers]) or usual

    def _check_linear_attention(self) -> None:
        if "full_attention" not in self.layer_types:
            raise FatalError(f"{self._path}: Phalanx needs at least one full_attention layer")
        if self.count("linear_num_value_heads") % self.count("linear_num_key_heads"):
            raise FatalError(f"{self._path}: linear_num_key_heads must divide linear_num_value_heads")
        if self.count("linear_conv_kernel_dim") < 2 or self.get("hidden_act") not in ("silu", "swish"):
            raise FatalError(f"{self._path}: linear attention needs a linear_conv_kernel_dim above 1, and silu")
