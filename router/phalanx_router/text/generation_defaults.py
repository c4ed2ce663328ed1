"""Default sampling parameters from a model's generation_config.json, for requests that do not choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx.internal.sampling_params import SPECS, TYPES, SamplingParams


@dataclass(frozen=True)
class GenerationDefaults:
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of SamplingParams
    max_new_tokens: int | None = None

    @staticmethod
    def read(directory: Path) -> "GenerationDefaults":
        path = directory / "generation_config.json"
        config = read_json(path, optional=True)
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

    def sampling(self, given: Mapping[str, Any], temperature: float) -> SamplingParams:
        """`temperature` is the API's own default, which the model's goes before."""
        return SamplingParams(**{"temperature": temperature, **self.settings, **given})
