"""Weight-only int8 GEMM (W8A16). Weights are dequantized in registers, so memory is read at a byte per weight."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.interface import PackedWeight


class _Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


def tile_for(rows: int, element_bytes: int) -> _Tile:
    if element_bytes == 4:  # exact float32 products do not use the tensor cores, and need many registers
        return _Tile(rows=32, outputs=64, depth=32, warps=4, stages=2)
    if rows <= 16:  # bound by memory: enough programs for every multiprocessor, each with many bytes in flight
        return _Tile(rows=16, outputs=32, depth=256, warps=4, stages=4)
    if rows <= 256:
        return _Tile(rows=64, outputs=64, depth=128, warps=4, stages=3)
    return _Tile(rows=128, outputs=128, depth=64, warps=4, stages=3)


def int8_linear(x: Tensor, weight: PackedWeight) -> Tensor:
    y, tile = x.new_empty(len(x), weight.out_features), tile_for(len(x), x.itemsize)
    # Programs that run together share their weights, which therefore leave memory once.
    grid = (triton.cdiv(len(x), tile.rows), triton.cdiv(weight.out_features, tile.outputs))
    _int8_linear[grid](
        x,
        x.stride(0),
        weight.data,
        weight.scales,
        weight.bias,
        y,
        len(x),
        weight.out_features,
        weight.in_features,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit(do_not_specialize=["num_rows"])
def _int8_linear(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    num_rows: int,
    out_features: int,
    in_features: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :]
    outputs = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_row, is_output = rows < num_rows, outputs < out_features
    x += rows.to(tl.int64) * x_stride
    weight += outputs.to(tl.int64) * in_features
    sums = multiply(weight, is_output, x, is_row, in_features, ROWS, OUTPUTS, DEPTH)
    sums *= tl.load(scales + outputs, is_output)
    if bias is not None:
        sums += tl.load(bias + outputs, is_output).to(tl.float32)
    tl.store(y + rows.to(tl.int64) * out_features + outputs, sums, is_row & is_output)


@triton.jit
def multiply(
    weight: tl.tensor,
    is_output: tl.tensor,
    x: tl.tensor,
    is_row: tl.tensor,
    in_features: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Takes pointers to the rows of each. Gives [OUTPUTS, ROWS], since Hopper's tensor cores take only the left
    operand from registers."""
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(0, in_features, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        left = tl.load(weight + inputs[None, :], is_output & (inputs[None, :] < in_features), other=0)
        right = tl.load(x + inputs[:, None], is_row & (inputs[:, None] < in_features), other=0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    return sums
