"""GEMM with dense or int8 weights (W8A16). Those are dequantized in registers, so memory is read at a byte per weight.

No tile splits the depth among programs. So each output is one chain of tensor-core steps along the depth, whatever the
tile, and a row's bits do not depend on the batch as long as the tiles use the same kind of step.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.interface import PackedWeight

# So many blocks of rows pass over the weights together, which keeps both in the second-level cache.
BLOCKS_PER_BAND = 8


class Tile(NamedTuple):
    most_rows: float  # of a product that takes this tile; of each group, on average, in a grouped one
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


# Read at each launch, so a benchmark can put others in. A product takes the first that has room for its rows.
TILES = {
    # Exact float32 products do not use the tensor cores, and need many registers.
    "float32": (Tile(math.inf, rows=32, outputs=64, depth=32, warps=4, stages=2),),
    "default": (
        # Bound by memory: enough programs for every multiprocessor, each with many bytes in flight.
        Tile(16, rows=16, outputs=32, depth=256, warps=4, stages=4),
        Tile(256, rows=64, outputs=64, depth=128, warps=4, stages=3),
        Tile(math.inf, rows=128, outputs=128, depth=64, warps=4, stages=3),
    ),
    # With fewer than 64 outputs, Hopper and Blackwell get an older instruction, which need not round the same way.
    "batch-invariant": (
        Tile(16, rows=16, outputs=64, depth=128, warps=4, stages=5),
        Tile(128, rows=64, outputs=64, depth=128, warps=4, stages=3),
        Tile(1024, rows=128, outputs=128, depth=64, warps=8, stages=3),
        Tile(math.inf, rows=256, outputs=128, depth=64, warps=8, stages=3),
    ),
}


def tile_for(rows: int, element_bytes: int, batch_invariant: bool) -> Tile:
    kind = "float32" if element_bytes == 4 else "batch-invariant" if batch_invariant else "default"
    return next(tile for tile in TILES[kind] if rows <= tile.most_rows)


def linear(x: Tensor, weight: PackedWeight, batch_invariant: bool) -> Tensor:
    rows = x.shape[0]
    y, tile = x.new_empty(rows, weight.out_features), tile_for(rows, x.itemsize, batch_invariant)
    blocks = triton.cdiv(rows, tile.rows)
    band = min(blocks, BLOCKS_PER_BAND)
    grid = (band * triton.cdiv(weight.out_features, tile.outputs), triton.cdiv(blocks, band))
    _linear[grid](
        x,
        x.stride(0),
        weight.data,
        weight.scales,
        weight.bias,
        y,
        rows,
        weight.out_features,
        weight.in_features,
        band,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or one tile might round between the scale and the addition, and another not
    )
    return y


@triton.jit(do_not_specialize=["num_rows", "band"])
def _linear(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    num_rows: int,
    out_features: int,
    in_features: int,
    band: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first_row = (tl.program_id(1) * band + tl.program_id(0) % band) * ROWS
    if first_row >= num_rows:
        return
    rows = (first_row + tl.arange(0, ROWS))[None, :]
    outputs = (tl.program_id(0) // band * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_row, is_output = rows < num_rows, outputs < out_features
    x += rows.to(tl.int64) * x_stride
    weight += outputs.to(tl.int64) * in_features
    sums = multiply(weight, is_output, x, is_row, in_features, ROWS, OUTPUTS, DEPTH)
    if scales is not None:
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
