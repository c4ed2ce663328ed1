"""What a checkpoint's `quantization_config` says about its layers, whatever the method. Imports no torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from phalanx_shard.quantization.layout import Layout

Storage = Literal["gptq", "gptq_v2", "awq", "pack-quantized", "int-quantized", "fp8", "mxfp4"]

# A config names classes of module, which a checkpoint does not record.
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|wpe|word_embeddings)$")
LINEAR = re.compile(f"(?!{EMBEDDING.pattern})")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)$")

_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized and stored."""

    storage: Storage
    bits: int
    group_size: int = 0  # the inputs that share a scale; 0 is all
    group_rows: int | None = 1  # the outputs that do; 0 is all, and None is one or all, as the scales' shape says
    is_symmetric: bool = True
    is_reordered: bool = False  # act-order: a tensor gives each input's group

    @property
    def type_name(self) -> str:
        return self.storage if self.storage in ("fp8", "mxfp4") else f"int{self.bits}"

    def layout(self, scale_dtype: Any) -> Layout:
        """`scale_dtype` names the type of the stored scales. Only float32 holds a scale times a zero point exactly."""
        if self.storage == "fp8":
            return Layout(8, self.group_size, is_fp8=True)
        if self.storage == "mxfp4":
            return Layout(4, self.group_size, "bfloat16", table=_DOUBLED_E2M1)
        if self.is_symmetric:
            return Layout(self.bits, self.group_size, scale_dtype, zero=2 ** (self.bits - 1))
        return Layout(self.bits, self.group_size, has_offsets=True)


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's tensors say which layers are quantized, and this says how."""

    method: str
    patterns: Sequence[tuple[re.Pattern[str], Scheme | None]]  # the first that matches a layer's name counts
    named: Mapping[str, Scheme | None] = field(default_factory=dict)  # goes before the patterns
    skipped: Sequence[re.Pattern[str]] = ()  # tools spell these loosely, so they only serve estimates
    unused: Sequence[str] = ()  # what else it quantizes, which is left at the server's own precision

    @cached_property
    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in (*self.patterns, *self.named.items()) if scheme is not None}

    @property
    def name(self) -> str:
        """Such as gptq-int4, or fp8."""
        return "-".join(dict.fromkeys([self.method, *sorted(scheme.type_name for scheme in self.schemes)]))

    def scheme_of(self, layer: str) -> Scheme | None:
        """For a layer that is stored quantized. Its name may have changed since the config was written."""
        return next(iter(self.schemes)) if len(self.schemes) == 1 else self._match(layer)

    def expected_scheme(self, layer: str) -> Scheme | None:
        """From the config alone. None if the layer is left unquantized."""
        return None if any(pattern.match(layer) for pattern in self.skipped) else self._match(layer)

    def _match(self, layer: str) -> Scheme | None:
        if layer in self.named:
            return self.named[layer]
        return next((scheme for pattern, scheme in self.patterns if pattern.match(layer)), None)
