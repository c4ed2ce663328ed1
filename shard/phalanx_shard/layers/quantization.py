"""Weight-only int8 quantization, per output channel, done at load time."""

import torch
from torch import Tensor

_ROWS_PER_SLICE = 4096  # bounds the float32 copies


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round each output's weights to 255 even steps. Returns them, and each output's step in float32."""
    scales = (weight.abs().amax(dim=1).float() / 127).clamp(min=torch.finfo(torch.float32).tiny)
    rounded = torch.empty(weight.shape, dtype=torch.int8)
    for first in range(0, len(weight), _ROWS_PER_SLICE):
        rows = slice(first, first + _ROWS_PER_SLICE)
        rounded[rows] = (weight[rows] / scales[rows, None]).round_()
    return rounded, scales
