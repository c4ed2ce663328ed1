"""Default sampling parameters from a model's generation_config.json, for requests that do not choose."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx.internal.sampling_params import SPECS, TYPES, Range, SamplingParams

logger = logging.getLogger(__name__)

_NOT_APPLIED = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0}  # with the values that ask for nothing
_OVERRIDABLE = {name: spec.range for name, spec in SPECS.items() if spec.range and TYPES[name] in (int, float)}
_OVERRIDABLE["max_new_tokens"] = Range(1)


@dataclass(frozen=True)
class GenerationDefaults:
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of SamplingParams
    max_new_tokens: int | None = None
    new_tokens_limit: int | None = None  # also for a request that asks for more

    @staticmethod
    def read(directory: Path) -> "GenerationDefaults":
        path = directory / "generation_config.json"
        config = read_json(path, optional=True)
        if asked := [name for name, off in _NOT_APPLIED.items() if config.get(name) not in (None, off)]:
            logger.warning(f"{path} sets {', '.join(asked)}, which Phalanx does not apply")
        counted = ("always", "with_do_sample") if config.get("do_sample") else ("always",)
        settings = {"temperature": 1.0} if config.get("do_sample") else {}
        names = [
            each.name for each in pb.Sampling.DESCRIPTOR.fields if each.name in SPECS
        ]  # faults are told in this order
        types = {name: TYPES[name] for name in names if SPECS[name].from_config in counted} | {"max_new_tokens": int}
        given = {name: config[name] for name in types if config.get(name) is not None}
        for name, value in given.items():
            if not isinstance(value, int if types[name] is int else int | float) or value < 0:
                kind = "an integer" if types[name] is int else "a number"
                raise FatalError(f"{path}: {name} must be {kind} of at least 0, not {value!r}")
        max_new_tokens = given.pop("max_new_tokens", None)
        return GenerationDefaults(settings | given, max_new_tokens)

    def overridden(self, overrides: Mapping[str, Any]) -> "GenerationDefaults":
        """With --override-generation-config. As in vLLM, `do_sample` has no say, and a top_k of -1 is off."""
        given = {name: 0 if (name, value) == ("top_k", -1) else value for name, value in overrides.items()}
        for name, value in given.items():
            _check_override(name, value)
        limit = given.pop("max_new_tokens", None)
        return GenerationDefaults({**self.settings, **given}, limit or self.max_new_tokens, limit)

    def sampling(self, given: Mapping[str, Any], temperature: float) -> SamplingParams:
        """`temperature` is the API's own default, which the model's goes before."""
        return SamplingParams(**{"temperature": temperature, **self.settings, **given})


def _check_override(name: str, value: Any) -> None:
    if name not in _OVERRIDABLE:
        raise FatalError(f"--override-generation-config cannot set {name}, only {', '.join(_OVERRIDABLE)}")
    low, high, excludes_low = _OVERRIDABLE[name]
    kind, types = ("a number", (int, float)) if TYPES.get(name) is float else ("an integer", (int,))
    if type(value) not in types or not low <= value <= high or (excludes_low and value == low):
        bounds = f"{'above' if excludes_low else 'of at least'} {low:g}" + f" and at most {high:g}" * (high < math.inf)
        raise FatalError(f"--override-generation-config: {name} must be {kind} {bounds}, not {value!r}")
