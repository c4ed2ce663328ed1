"""The sampling parameters, each declared once: its type, its neutral value, its range and where it counts.

Validation, shard.proto's message, generation_config.json's defaults, span attributes and what the protocols pass
through all follow from here. A new parameter needs a line here, a field of the same name in shard.proto's `Sampling`
and in the bodies of the protocols that take it, and the code that applies it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

from phalanx.internal import shard_pb2 as pb


class Range(NamedTuple):
    low: float
    high: float = math.inf
    excludes_low: bool = False


@dataclass(frozen=True)
class Spec:
    range: Range | None = None
    is_per_token: bool = False  # it maps token ids to values, and the range is that of each value
    implies_sampling: bool = False  # a filter: it does nothing to a greedy answer, so to give it asks for sampling
    # When generation_config.json may set it. As in transformers, some count only if the file asks for sampling.
    from_config: Literal["never", "with_do_sample", "always"] = "never"
    span_attribute: str | None = None


def _filter(valid: Range, span_attribute: str | None = None) -> Spec:
    return Spec(valid, implies_sampling=True, from_config="with_do_sample", span_attribute=span_attribute)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults are neutral: greedy, with everything off. generation.proto gives each parameter's meaning.

    A request with several faults is told of the first in this order.
    """

    temperature: Annotated[
        float, Spec(Range(0, 1e6), from_config="with_do_sample", span_attribute="gen_ai.request.temperature")
    ] = 0.0
    top_k: Annotated[int, _filter(Range(0), "gen_ai.request.top_k")] = 0
    top_p: Annotated[float, _filter(Range(0, 1), "gen_ai.request.top_p")] = 1.0
    typical_p: Annotated[float, _filter(Range(0, 1, excludes_low=True))] = 1.0
    min_p: Annotated[float, _filter(Range(0, 1))] = 0.0
    repetition_penalty: Annotated[float, Spec(Range(0.01, 100), from_config="always")] = 1.0
    frequency_penalty: Annotated[float, Spec(Range(-2, 2), span_attribute="gen_ai.request.frequency_penalty")] = 0.0
    presence_penalty: Annotated[float, Spec(Range(-2, 2), span_attribute="gen_ai.request.presence_penalty")] = 0.0
    seed: Annotated[int | None, Spec(Range(0, 2**64 - 1))] = None
    logit_bias: Annotated[Mapping[int, float], Spec(Range(-100, 100), is_per_token=True)] = field(default_factory=dict)
    watermark: Annotated[bool, Spec()] = False
    relative_frequency: Annotated[bool, Spec()] = False  # these two are as shard.proto describes them
    processed_logprobs: Annotated[bool, Spec()] = False

    def to_proto(self, **changes: Any) -> pb.Sampling:
        """`changes` are fields of the message. A watermark has to be among them, since its strength is the server's."""
        values: dict[str, Any] = {**vars(self), "watermark": None, **changes}
        return pb.Sampling(**values)

    def span_attributes(self) -> dict[str, Any]:
        return {spec.span_attribute: getattr(self, name) for name, spec in SPECS.items() if spec.span_attribute}


TYPES = get_type_hints(SamplingParams)
SPECS: dict[str, Spec] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(SamplingParams, include_extras=True).items()
}
FILTERS = frozenset(name for name, spec in SPECS.items() if spec.implies_sampling)
# A field that the message leaves out is 0, which is not neutral for all. So every message starts from this.
GREEDY = SamplingParams()
