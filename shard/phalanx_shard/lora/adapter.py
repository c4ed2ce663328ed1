"""Reads a LoRA adapter's weights, as PEFT saves them."""

import hashlib
import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from phalanx_shard.lora.adapter_config import CONFIG_FILE, WEIGHT_FILE, AdapterConfig
from phalanx_shard.options import ShardOptions

_FIRST_FACTOR = re.compile(r"(?P<prefix>(base_model\.model\.)?(?P<module>.+))\.lora_A\.weight")
# A checkpoint and the model that transformers makes of it may nest the same layers in different ones of these.
_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
_NAMES_IN_A_MESSAGE = 3


class Adapter:
    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self._config = AdapterConfig(name, directory)
        self._directory = directory
        try:
            self._tensors = load_file(directory / WEIGHT_FILE)
        except (SafetensorError, OSError) as error:
            raise self._config.refusal(f"{directory / WEIGHT_FILE} is missing or damaged ({error})") from error
        if not self._tensors:
            raise self._config.refusal("it holds no tensors")
        matches = filter(None, map(_FIRST_FACTOR.fullmatch, self._tensors))
        self._layers = {_WRAPPERS.sub("", match["module"]): match for match in matches}
        self._unused = set(self._tensors)

    def digest(self) -> str:
        digest = hashlib.sha256((self._directory / CONFIG_FILE).read_bytes())
        with (self._directory / WEIGHT_FILE).open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest()

    def factors(self, layer: str, out_features: int, in_features: int) -> tuple[Tensor, Tensor] | None:
        """A [rank, in] and B [out, rank] in float32, such that the adapter adds B @ A to the layer's weight.

        They have these shapes even if the layer's own weight is stored transposed.
        """
        if (match := self._layers.get(_WRAPPERS.sub("", layer))) is None:
            return None
        rank, scale = self._config.rank_and_scale(match["module"])
        first = self._read(f"{match['prefix']}.lora_A.weight", [rank, in_features])
        return first, self._read(f"{match['prefix']}.lora_B.weight", [out_features, rank]) * scale

    def refuse_unused(self) -> None:
        """To be called once the model is built."""
        if names := sorted(self._unused):
            more = f" and {len(names) - _NAMES_IN_A_MESSAGE} more" if len(names) > _NAMES_IN_A_MESSAGE else ""
            raise self._config.refusal(
                f"there is no place for {', '.join(names[:_NAMES_IN_A_MESSAGE])}{more}. Phalanx adapts the linear "
                "layers of attention and of dense feed-forward layers, in the families that it runs natively"
            )

    def _read(self, name: str, shape: list[int]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise self._config.refusal(f"it has no tensor {name}")
        if list(tensor.shape) != shape:
            raise self._config.refusal(
                f"{name} has shape {list(tensor.shape)}, but its rank and the model imply {shape}"
            )
        if not tensor.is_floating_point() or not (tensor := tensor.float()).isfinite().all():
            raise self._config.refusal(f"{name} must hold finite floating-point numbers")
        self._unused.discard(name)
        return tensor


def open_adapters(options: ShardOptions) -> list[Adapter]:
    return [Adapter(name, directory) for name, directory in options.adapters]
