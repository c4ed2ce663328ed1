"""Default sampling parameters from a model's generation_config.json, for requests that do not choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_router.engine.types import Sampling

_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_ALWAYS = ("repetition_penalty", "max_new_tokens")
_INTEGERS = ("top_k", "max_new_tokens")


@dataclass(frozen=True)
class GenerationDefaults:
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of Sampling
    max_new_tokens: int | None = None

    @staticmethod
    def read(directory: Path) -> "GenerationDefaults":
        path = directory / "generation_config.json"
        config = read_json(path, optional=True)
        # As in transformers, the settings for sampling count only if the file asks for sampling.
        names, settings = (_WHEN_SAMPLING + _ALWAYS, {"temperature": 1.0}) if config.get("do_sample") else (_ALWAYS, {})
        given = {name: config[name] for name in names if config.get(name) is not None}
        for name, value in given.items():
            if not isinstance(value, int if name in _INTEGERS else int | float) or value < 0:
                kind = "an integer" if name in _INTEGERS else "a number"
                raise FatalError(f"{path}: {name} must be {kind} of at least 0, not {value!r}")
        max_new_tokens = given.pop("max_new_tokens", None)
        return GenerationDefaults(settings | given, max_new_tokens)

    def sampling(self, given: Mapping[str, Any], temperature: float) -> Sampling:
        """`temperature` is the API's own default, which the model's goes before."""
        return Sampling(**{"temperature": temperature, **self.settings, **given})
