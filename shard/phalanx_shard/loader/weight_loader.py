"""The weight loader: what layers and model files use to read, shard, quantize and pack one rank's weights."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.kernels.interface import Kernels, PackedWeight
from phalanx_shard.layers.quantization import quantize_int8
from phalanx_shard.loader.checkpoint import Weights
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.lora.adapter import Adapter

_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class WeightLoader:
    config: ModelConfig
    checkpoint: Weights
    kernels: Kernels
    group: ProcessGroup
    weight_dtype: torch.dtype
    quantized: bool
    adapters: Sequence[Adapter] = ()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight:
        # Each weight passes through a few copies on the heap, whose holes glibc would keep: half the weights' size.
        _LIBC.malloc_trim(0)
        if not self.quantized:
            return self.kernels.pack(weight, bias)
        rounded, scales = quantize_int8(weight)
        return self.kernels.pack(rounded, bias, scales)
