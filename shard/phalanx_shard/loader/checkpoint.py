"""Reads a rank's slices of the tensors in a safetensors checkpoint."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import weight_files
from phalanx_shard.quantization.matrix import Matrix

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# What has been read stays resident until its file is mapped anew, which takes too long to do for each expert's matrix.
_BYTES_PER_MAPPING = 16 << 20
_ROWS_PER_COMPARISON = 8192
# Masks and RoPE buffers that older checkpoints stored, and the vision half of a multimodal model.
_NOT_NEEDED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.|vision_tower\.|multi_modal_projector\.")


class Weights(Protocol):
    """What a model is built from: a Checkpoint, or dummy weights."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __contains__(self, name: str) -> bool:
        """A quantized layer counts as having its `.weight`."""

    def differ(self, first: str, second: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor: ...

    def read_matrix(self, name: str, shape: tuple[int, ...], *spans: range) -> Matrix:
        """As `read`, with a span for each axis, but it may stay quantized. All axes but the last become its rows."""

    def is_transposed(self, name: str) -> bool:
        """Whether a layer that transformers holds as [in, out], as GPT-2's, is stored so. Quantizers turn it round."""


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """The files are mapped, not read, so only the parts that a rank takes come into memory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tensors: dict[str, _Stored] = {}
        self._file: Any = None
        self._mapped_path, self._mapped_bytes = Path(), 0
        for path in weight_files(directory):
            with _opened(path) as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                for name, stored in slices.items():
                    self._tensors[name] = _Stored(path, tuple(stored.get_shape()), stored.get_dtype())
        if not self._tensors:
            raise FatalError(f"the checkpoint in {directory} holds no tensors")
        self.unread = {name for name in self._tensors if not _NOT_NEEDED.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest weight. Small tensors are often kept wider than the rest."""
        weights = [name for name in self._tensors if name.endswith(".weight")] or self._tensors
        return self._dtype_of(max(weights, key=lambda name: math.prod(self._tensors[name].shape)))

    def differ(self, first: str, second: str) -> bool:
        """Whether two tensors of one shape have other values."""
        shape = self._tensors[first].shape
        spans = (range(row, row + _ROWS_PER_COMPARISON) for row in range(0, shape[0], _ROWS_PER_COMPARISON))
        return not all(torch.equal(self.read(first, shape, rows), self.read(second, shape, rows)) for rows in spans)

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor:
        """Check a tensor's whole shape, and return these spans of its leading axes."""
        if name not in self._tensors:
            raise FatalError(f"the checkpoint in {self._directory} has no tensor {name}")
        self._dtype_of(name)
        self.unread.discard(name)
        stored = self._tensors[name]
        if stored.shape != shape:
            raise FatalError(f"{name} has shape {list(stored.shape)}, but config.json implies {list(shape)}")
        if self._mapped_path != stored.path or self._mapped_bytes > _BYTES_PER_MAPPING:
            self._file, self._mapped_path, self._mapped_bytes = _opened(stored.path), stored.path, 0
        tensor: Tensor = self._file.get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor[tuple(slice(span.start, span.stop) for span in spans)]

    def read_matrix(self, name: str, shape: tuple[int, ...], *spans: range) -> Matrix:
        return self.read(name, shape, *spans).flatten(0, -2)

    def is_transposed(self, name: str) -> bool:
        return True

    def _dtype_of(self, name: str) -> torch.dtype:
        stored = self._tensors[name].dtype
        if stored not in _DTYPES:
            raise FatalError(f"{name} is stored as {stored}; Phalanx reads {', '.join(_DTYPES)}")
        return _DTYPES[stored]


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except FileNotFoundError as error:
        raise FatalError(f"the weight file {path} is missing") from error
    except (SafetensorError, OSError) as error:
        raise FatalError(f"the weight file {path} is truncated or damaged ({error})") from error
