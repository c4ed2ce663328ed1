"""The schema and parser of a tensor model's optional config.yaml."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import Field

from phalanx.internal.errors import FatalError
from phalanx.internal.tensor_options import InputOverride, PoolingOptions, TensorWorkerOptions
from phalanx.internal.tensors import DTYPES, FREE
from phalanx_router.tensor_models.signature import MAX_AXES

CONFIG_FILE = "config.yaml"
MAX_VERSION = 2**63 - 1  # as in TF-Serving's messages

Name = Annotated[str, Field(min_length=1)]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class InputConfig(_Strict):
    name: Name | None = None
    dtype: Annotated[str, Field(pattern=f"^({'|'.join(DTYPES)})$")] | None = None
    shape: Annotated[list[Annotated[int, Field(ge=FREE, lt=2**31)]], Field(max_length=MAX_AXES)] | None = None


class EmbeddingConfig(_Strict):
    """docs/embeddings.md describes the keys."""

    pooling: Literal["mean", "cls", "last", "none"]
    max_tokens: int = Field(ge=1, le=1 << 20)
    normalize: bool = True
    truncate: bool = False
    min_dimensions: Annotated[int, Field(ge=1)] | None = None
    output: Name | None = None
    labels: Annotated[list[str], Field(min_length=1)] | None = None


class TensorModelConfig(_Strict):
    """docs/tensor-models.md describes the keys."""

    version: Annotated[int, Field(ge=0, le=MAX_VERSION)] | None = None
    keep_versions: int = Field(1, ge=1)
    max_batch_size: int = Field(64, ge=1, lt=2**31)
    max_wait_ms: float = Field(2, ge=0)
    max_queue_ms: float = Field(10_000, gt=0)
    max_queue_size: int = Field(1024, ge=1)
    independent_rows: bool = False
    warm_up: bool = True
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    inputs: dict[str, InputConfig] = {}  # by the model's own names, as are the outputs
    outputs: dict[str, Name] = {}
    labels: Annotated[list[str], Field(min_length=1)] | None = None  # of the scores, for TF-Serving's Classify
    embedding: EmbeddingConfig | None = None

    def for_one_version(self) -> "TensorModelConfig":
        """Without the keys that only choose among versions, so that changing those reloads nothing."""
        return self.model_copy(update={"version": None, "keep_versions": 1})

    def for_worker(self, label: str, model_file: Path, device: str) -> TensorWorkerOptions:
        embedding = self.embedding
        return TensorWorkerOptions(
            label=label,
            model_file=model_file,
            device=device,
            threads=self.threads,
            max_batch_size=self.max_batch_size,
            warm_up=self.warm_up,
            independent_rows=self.independent_rows,
            inputs={own: InputOverride(each.name, each.dtype, each.shape) for own, each in self.inputs.items()},
            outputs=self.outputs,
            pooling=PoolingOptions(embedding.pooling, embedding.output, embedding.max_tokens) if embedding else None,
        )


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would let the last of two equal keys win."""
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"`{repeated[0]}` is given twice")
        return super().construct_mapping(node, deep)


# In YAML 1.1, which PyYAML follows, a version of 010 would be 8, and 08 and 1e3 would be text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile("[0-9]+$"), "0")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def parse_config(content: bytes, path: str) -> TensorModelConfig:
    """Raises FatalError, naming the path and the key."""
    try:
        given = yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FatalError(f"{path} is not valid YAML: {_yaml_problem(error)}") from error
    if not isinstance(given, dict | None):
        raise FatalError(f"{path} must hold lines of `key: value`")
    try:
        config = TensorModelConfig.model_validate(given or {})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise FatalError(f"{path}: there is no key {key!r}") from None
        raise FatalError(f"{path}: {key!r} is invalid: {problem['msg']}") from None
    if config.max_wait_ms >= config.max_queue_ms:
        raise FatalError(f"{path}: 'max_wait_ms' must be less than 'max_queue_ms', after which requests are dropped")
    return config


def _yaml_problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, in line {error.problem_mark.line + 1}"
    return " ".join(str(error).split())
