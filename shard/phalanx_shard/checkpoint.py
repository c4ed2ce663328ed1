"""Reading slices of a safetensors checkpoint."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import weight_files

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Weights(Protocol):
    """What a model is built from: a Checkpoint, or made-up tensors."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor: ...


class Checkpoint(ExitStack):
    """The files are mapped, not read, so a rank touches only the parts that it takes."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._tensors: dict[str, Any] = {}
        self.callback(self._tensors.clear)
        for path in weight_files(directory):
            try:
                file = self.enter_context(safe_open(path, framework="pt"))
            except FileNotFoundError as error:
                raise FatalError(f"the weight file {path} is missing") from error
            except (SafetensorError, OSError) as error:
                raise FatalError(f"the weight file {path} is truncated or damaged ({error})") from error
            self._tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        if not self._tensors:
            raise FatalError(f"the checkpoint in {directory} holds no tensors")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest weight. Small tensors are often kept wider than the rest."""
        weights = [name for name in self._tensors if name.endswith(".weight")] or self._tensors
        return self._dtype_of(max(weights, key=lambda name: math.prod(self._tensors[name].get_shape())))

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor:
        """Check a tensor's whole shape, and return these spans of its leading axes."""
        if name not in self._tensors:
            raise FatalError(f"the checkpoint in {self._directory} has no tensor {name}")
        self._dtype_of(name)
        stored = self._tensors[name]
        if tuple(stored.get_shape()) != shape:
            raise FatalError(f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}")
        tensor: Tensor = stored[tuple(slice(span.start, span.stop) for span in spans) or slice(None)]
        return tensor

    def _dtype_of(self, name: str) -> torch.dtype:
        stored = self._tensors[name].get_dtype()
        if stored not in _DTYPES:
            raise FatalError(f"{name} is stored as {stored}; Phalanx reads {', '.join(_DTYPES)}")
        return _DTYPES[stored]
