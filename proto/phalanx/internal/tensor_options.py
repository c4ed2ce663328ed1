"""The configuration of a tensor model's worker: what it needs of the model's config.yaml, which the router checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class InputOverride:
    name: str | None = None
    dtype: str | None = None
    shape: Sequence[int] | None = None


@dataclass(frozen=True)
class PoolingOptions:
    pooling: str
    output: str | None
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class TensorWorkerOptions:
    label: str  # NAME/VERSION
    model_file: Path
    device: str
    threads: int | None
    max_batch_size: int
    warm_up: bool
    independent_rows: bool
    inputs: Mapping[str, InputOverride]  # by the model's own names, as are the outputs
    outputs: Mapping[str, str]
    pooling: PoolingOptions | None  # of an embedding model
