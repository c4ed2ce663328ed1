"""`--quantize`: rounding an ordinary checkpoint's weights to the nearest code while loading."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from phalanx_shard.quantization.layout import BLOCK, Layout
from phalanx_shard.quantization.matrix import QuantizedMatrix

_ROWS_PER_SLICE = 4096  # bounds the float32 copies
_TINY = torch.finfo(torch.float32).tiny
INT4 = Layout(bits=4, group_size=BLOCK, scale_dtype="float16", has_offsets=True)
FP8 = Layout(bits=8, group_size=0, is_fp8=True)


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round each output's weights to 255 even steps. Returns them, and each output's step in float32."""
    scales = (weight.abs().amax(dim=1).float() / 127).clamp(min=_TINY)
    rounded = weight.new_empty(weight.shape, dtype=torch.int8)
    for first in range(0, len(weight), _ROWS_PER_SLICE):
        rows = slice(first, first + _ROWS_PER_SLICE)
        rounded[rows] = (weight[rows] / scales[rows, None]).round_()
    return rounded, scales


def quantize_int4(weight: Tensor) -> QuantizedMatrix:
    """Round each group to 16 even steps from its least weight to its largest."""
    width, parts = weight.shape[1], []
    for rows in weight.split(_ROWS_PER_SLICE):
        groups = pad(rows.float(), (0, -width % BLOCK)).unflatten(1, (-1, BLOCK))
        least, largest = groups.aminmax(dim=2, keepdim=True)
        offsets, scales = least.half(), ((largest - least) / 15).half()
        codes = ((groups - offsets) / scales.float().clamp(min=_TINY)).round_().clamp_(0, 15).to(torch.uint8)
        parts.append((codes.flatten(1)[:, :width], scales[:, :, 0], offsets[:, :, 0]))
    return QuantizedMatrix.of(INT4, *map(torch.cat, zip(*parts, strict=True)))


def quantize_fp8(weight: Tensor) -> QuantizedMatrix:
    """Scale each output's largest weight to float8_e4m3fn's largest value."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax(dim=1, keepdim=True).float() / largest).clamp(min=_TINY)
    slices = zip(weight.split(_ROWS_PER_SLICE), scales.split(_ROWS_PER_SLICE), strict=True)
    codes = [
        (rows / scale).clamp_(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8) for rows, scale in slices
    ]
    return QuantizedMatrix.of(FP8, torch.cat(codes), scales)
