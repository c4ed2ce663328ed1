"""GEMM with dense, int8 or quantized weights. They are dequantized in registers, so memory is read at their own size.

Each output is one chain of tensor-core steps along the depth, whatever the tile. So a row's bits do not depend on the
batch as long as the tiles use the same kind of step.

Unpacking a quantized weight for a few rows needs more programs than its outputs give. So its depth is cut into
segments, by its shape alone, whose chains are added in order. With batch invariance, large tiles add the same segments.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.cuda.quantized import add_fp8_product, operand, unpack
from phalanx_shard.kernels.cuda.quantized_rows import prepare_rows
from phalanx_shard.kernels.interface import PackedWeight

# So many blocks of rows pass over the weights together, which keeps both in the second-level cache.
BLOCKS_PER_BAND = 8
_SEGMENT_MULTIPLE = 512  # inputs; every tile's depth divides it
_OUTPUTS_PER_MULTIPROCESSOR = 256  # that segments aim for: four programs of the smallest tile
_SUMS_PER_PROGRAM = 512


class Tile(NamedTuple):
    most_rows: float  # of a product that takes this tile; of each group, on average, in a grouped one
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    splits: bool = False  # whether each segment of the depth gets programs of its own


_QUANTIZED_TILES = (
    Tile(16, rows=16, outputs=64, depth=128, warps=4, stages=4, splits=True),
    Tile(128, rows=64, outputs=64, depth=128, warps=4, stages=3, splits=True),
    Tile(1024, rows=128, outputs=64, depth=64, warps=4, stages=3),
)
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
    # A weight is unpacked once for each block of rows, so those are long.
    "quantized": (*_QUANTIZED_TILES, Tile(math.inf, rows=256, outputs=128, depth=64, warps=8, stages=3)),
    # These keep a second set of sums, for a segment or for one turn of FP8.
    "quantized, two sums": (*_QUANTIZED_TILES, Tile(math.inf, rows=128, outputs=128, depth=64, warps=8, stages=3)),
}


def tile_for(rows: int, element_bytes: int, batch_invariant: bool, weight: PackedWeight | None = None) -> Tile:
    kind = "batch-invariant" if batch_invariant else "default"
    fp8_depth = 0
    if weight is not None and weight.layout is not None:
        if weight.extras.takes_fp8_rows:  # a turn is scaled on its own, so it is the same in every tile
            group_size = weight.layout.group_size
            fp8_depth = 128 if group_size == weight.depth else math.gcd(group_size, 128)
        kind = "quantized, two sums" if batch_invariant or fp8_depth else "quantized"
    tile = next(tile for tile in TILES["float32" if element_bytes == 4 else kind] if rows <= tile.most_rows)
    return tile._replace(depth=fp8_depth) if fp8_depth else tile


def segment_for(weight: PackedWeight, multiprocessors: int) -> int:
    """The inputs in each segment of the depth."""
    wanted = triton.cdiv(_OUTPUTS_PER_MULTIPROCESSOR * multiprocessors, weight.out_features)
    segment: int = triton.cdiv(weight.depth, wanted * _SEGMENT_MULTIPLE) * _SEGMENT_MULTIPLE
    return segment


def linear(x: Tensor, weight: PackedWeight, batch_invariant: bool, multiprocessors: int) -> Tensor:
    rows, outputs = x.shape[0], weight.out_features
    y, tile = x.new_empty(rows, outputs), tile_for(rows, x.itemsize, batch_invariant, weight)
    segment = segment_for(weight, multiprocessors)
    has_segments = weight.layout is not None and x.itemsize == 2 and segment < weight.depth
    splits = triton.cdiv(weight.depth, segment) if has_segments and tile.splits else 1
    parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if splits > 1 else None
    x, x_scales = prepare_rows(x, weight)
    data, packing = operand(weight)
    blocks = triton.cdiv(rows, tile.rows)
    band = min(blocks, BLOCKS_PER_BAND)
    grid = (band * triton.cdiv(outputs, tile.outputs), triton.cdiv(blocks, band), splits)
    _linear[grid](
        x,
        x.stride(0),
        x_scales,
        data,
        weight.scales,
        weight.bias,
        y,
        parts,
        rows,
        outputs,
        weight.depth,
        segment,
        band,
        FOLDS=has_segments and batch_invariant and not tile.splits,
        PACKING=packing,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or one tile might round between the scale and the addition, and another not
    )
    if parts is not None:
        _fold_segments[rows, triton.cdiv(outputs, _SUMS_PER_PROGRAM)](
            parts, splits, x_scales, weight.scales, weight.bias, y, outputs, _SUMS_PER_PROGRAM, enable_fp_fusion=False
        )
    return y


@triton.jit(do_not_specialize=["num_rows", "band"])
def _linear(
    x: tl.tensor,
    x_stride: int,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    num_rows: int,
    out_features: int,
    depth: int,
    segment: int,
    band: int,
    FOLDS: tl.constexpr,
    PACKING: tl.constexpr,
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
    places = rows.to(tl.int64) * out_features + outputs
    if parts is not None:
        start = tl.program_id(2) * segment
        sums = multiply(weight, outputs, is_output, x, is_row, start, start + segment, depth, PACKING, DEPTH)
        tl.store(parts + tl.program_id(2) * num_rows * out_features + places, sums, is_row & is_output)
    else:
        if FOLDS:
            sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
            for start in range(0, depth, segment):
                sums += multiply(weight, outputs, is_output, x, is_row, start, start + segment, depth, PACKING, DEPTH)
        else:
            sums = multiply(weight, outputs, is_output, x, is_row, 0, depth, depth, PACKING, DEPTH)
        if x_scales is not None:
            sums *= tl.load(x_scales + rows, is_row)
        tl.store(y + places, _finish(sums, scales, bias, outputs, is_output), is_row & is_output)


@triton.jit(do_not_specialize=["splits"])
def _fold_segments(
    parts: tl.tensor,
    splits: int,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    out_features: int,
    OUTPUTS: tl.constexpr,
) -> None:
    row, outputs = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_output, sums = outputs < out_features, tl.zeros((OUTPUTS,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        sums += tl.load(parts + (split * tl.num_programs(0) + row) * out_features + outputs, is_output)
    if x_scales is not None:
        sums *= tl.load(x_scales + row)
    tl.store(y + row * out_features + outputs, _finish(sums, scales, bias, outputs, is_output), is_output)


@triton.jit
def _finish(sums: tl.tensor, scales: tl.tensor, bias: tl.tensor, outputs: tl.tensor, is_output: tl.tensor) -> tl.tensor:
    if scales is not None:
        sums *= tl.load(scales + outputs, is_output)
    if bias is not None:
        sums += tl.load(bias + outputs, is_output).to(tl.float32)
    return sums


@triton.jit
def multiply(
    weight: tl.tensor,
    outputs: tl.tensor,
    is_output: tl.tensor,
    x: tl.tensor,
    is_row: tl.tensor,
    start: int,
    end: int,
    depth: int,
    PACKING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Sums the inputs from `start` to `end`, given pointers to the rows of x. Gives [outputs, rows], since Hopper's
    tensor cores take only the left operand from registers."""
    sums = tl.zeros((outputs.shape[0], x.shape[1]), tl.float32)
    for first in range(start, tl.minimum(end, depth), DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        right = tl.load(x + inputs[:, None], is_row & (inputs[:, None] < depth), other=0.0)
        if right.dtype.is_fp8():
            sums = add_fp8_product(sums, weight, outputs, is_output, first, depth, right, PACKING)
        else:
            if PACKING is None:
                places = outputs.to(tl.int64) * depth + inputs[None, :]
                left = tl.load(weight + places, is_output & (inputs[None, :] < depth), other=0)
            else:
                left = unpack(weight, outputs, is_output, first, depth, PACKING, DEPTH)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    return sums
