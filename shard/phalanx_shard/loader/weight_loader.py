"""The weight loader: what layers and model files use to read, shard, quantize and pack one rank's weights."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.kernels.interface import Kernels, PackedWeight
from phalanx_shard.loader.checkpoint import Weights
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.lora.adapter import Adapter
from phalanx_shard.quantization.matrix import Matrix, QuantizedMatrix
from phalanx_shard.quantization.rounding import quantize_fp8, quantize_int4, quantize_int8

_LIBC = ctypes.CDLL(None)
_ROUNDINGS = {"int4": quantize_int4, "fp8": quantize_fp8}


@dataclass(frozen=True)
class WeightLoader:
    config: ModelConfig
    checkpoint: Weights
    kernels: Kernels
    group: ProcessGroup
    weight_dtype: torch.dtype
    quantize: str | None = None  # what to round dense weights to
    adapters: Sequence[Adapter] = ()

    @property
    def unsharded(self) -> "WeightLoader":
        """For a small layer that every rank holds whole."""
        return replace(self, group=ProcessGroup())

    def vector(self, name: str, size: int) -> Tensor:
        """A copy in float32, on the device."""
        return self.checkpoint.read(name, (size,)).to(self.kernels.device, torch.float32, copy=True)

    def pack(self, weight: Matrix, bias: Tensor | None = None, is_table: bool = False) -> PackedWeight:
        """An embedding or an output head is rounded to no less than int8, since its errors go straight to logits."""
        # Each weight passes through a few copies on the heap, whose holes glibc would keep: half the weights' size.
        _LIBC.malloc_trim(0)
        if isinstance(weight, QuantizedMatrix):
            return self.kernels.pack_quantized(weight, bias)
        weight = weight.to(self.weight_dtype)
        if not self.quantize:
            return self.kernels.pack(weight, bias)
        if self.quantize in _ROUNDINGS and not is_table:
            return self.kernels.pack_quantized(_ROUNDINGS[self.quantize](weight), bias)
        rounded, scales = quantize_int8(weight)
        return self.kernels.pack(rounded, bias, scales)
