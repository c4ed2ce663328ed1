"""The register tile behind every matrix product, attention's two included.

A panel is PANEL adjacent columns of a matrix, two vectors wide. A tile multiplies a few rows of float32 by one
panel, with all its sums in registers. Each sum is one chain of fused multiply-adds in order of depth, so neither
the tile's height nor a pause in the chain changes a bit of it.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from phalanx_shard.kernels.cpu.jit import device_function, intrinsic
from phalanx_shard.kernels.cpu.program import Matrix, row_of
from phalanx_shard.kernels.cpu.simd import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    REGISTERS,
    Bytes,
    call,
    emit_fma,
    spread,
)

PANEL = 2 * LANES
TILE_ROWS = 12 if REGISTERS == 32 else 6

# How a panel's elements are stored. In BFLOAT16, lane i holds column i and column LANES + i side by side.
FLOAT32, FLOAT16, BFLOAT16 = range(3)
FORMATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

_HALF = ir.HalfType()


def _emit_panel_row(builder: Any, storage: int, address: Any) -> list[Any]:
    """Load one row of a panel, widened exactly to two vectors."""

    def vectors(kind: Any, count: int) -> list[Any]:
        first = builder.bitcast(address, kind.as_pointer())
        return [builder.load(builder.gep(first, [I64(index)]), align=1) for index in range(count)]

    if storage == FLOAT32:
        return vectors(FLOATS, 2)
    if storage == FLOAT16:
        return [builder.fpext(half, FLOATS) for half in vectors(ir.VectorType(_HALF, LANES), 2)]
    # A bfloat16 is the upper half of a float32.
    [pairs] = vectors(INTS, 1)
    halves = builder.shl(pairs, INTS([16] * LANES)), builder.and_(pairs, INTS([-1 << 16] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def _emit_tile(builder: Any, storage: int, rows: int, values: Any) -> None:
    x, x_stride, panel, panel_stride, depth, y, y_stride, accumulate, ahead, ahead_stride = values
    x_rows = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
    targets = [
        builder.bitcast(builder.gep(y, [builder.add(builder.mul(y_stride, I64(row)), I64(lane))]), FLOATS.as_pointer())
        for row in range(rows)
        for lane in (0, LANES)
    ]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in targets]
    with builder.if_then(accumulate):
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(target, align=4), total)
    with cgutils.for_range(builder, depth) as loop:
        wanted = builder.gep(ahead, [builder.mul(loop.index, ahead_stride)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, I32(0), I32(2), I32(1))
        columns = _emit_panel_row(builder, storage, builder.gep(panel, [builder.mul(loop.index, panel_stride)]))
        for row, x_row in enumerate(x_rows):
            factor = spread(builder, builder.load(builder.gep(x_row, [loop.index])))
            for total, column in zip(sums[2 * row : 2 * row + 2], columns, strict=True):
                builder.store(emit_fma(builder, factor, column, builder.load(total)), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


@intrinsic
def _tile(typing: Any, storage: Any, rows: Any, operands: Any) -> Any:
    """Jump to the loop that was unrolled for this storage format and height."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, values[2])
        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(values[0], I64(TILE_ROWS)), values[1]), end)
        for storage in FORMATS.values():
            for rows in range(1, TILE_ROWS + 1):
                block = builder.append_basic_block()
                switch.add_case(I64(storage * TILE_ROWS + rows), block)
                builder.position_at_end(block)
                _emit_tile(builder, storage, rows, unpacked)
                builder.branch(end)
        builder.position_at_end(end)

    return types.void(types.int64, types.int64, operands), generate


@device_function
def multiply(
    x: Matrix, rows: int, panel: Bytes, panel_stride: int, storage: int, y: Matrix, accumulate: bool, ahead: Bytes
) -> None:
    """y[:rows, :PANEL] = x[:rows] @ panel, added to y if `accumulate`. The panel has x.width rows.

    Meanwhile as many bytes as the panel has are fetched from `ahead`, evenly over the tiles, so that memory stays
    busy while the later tiles work from the cache.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    ahead_stride = (PANEL * element_bytes(storage) + tiles - 1) // tiles
    first = 0
    for tile in range(tiles):
        height = (rows - first) // (tiles - tile)
        operands = (row_of(x, first), x.stride, panel, panel_stride, x.width, row_of(y, first), y.stride, accumulate)
        _tile(storage, height, operands + (ahead + tile * x.width * ahead_stride, ahead_stride))  # noqa: RUF005
        first += height


@device_function
def element_bytes(storage: int) -> int:
    return 4 if storage == FLOAT32 else 2


@intrinsic
def _read(typing: Any, address: Any, storage: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, storage = values
        result = cgutils.alloca_once(builder, F32)
        with builder.if_else(builder.icmp_signed("==", storage, I64(FLOAT32))) as (wide, narrow):
            with wide:
                builder.store(builder.load(builder.bitcast(address, F32.as_pointer())), result)
            with narrow:
                bits = builder.load(builder.bitcast(address, ir.IntType(16).as_pointer()))
                half = builder.fpext(builder.bitcast(bits, _HALF), F32)
                brain = builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)
                builder.store(builder.select(builder.icmp_signed("==", storage, I64(FLOAT16)), half, brain), result)
        return builder.load(result)

    return types.float32(address, types.int64), generate


@device_function
def read_element(panel_row: Bytes, column: int, storage: int) -> float:
    if storage == BFLOAT16:
        column = column % LANES * 2 + column // LANES
    value: float = _read(panel_row + column * element_bytes(storage), storage)
    return value


@intrinsic
def _write_as_half(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(builder.fptrunc(values[1], _HALF), builder.bitcast(values[0], _HALF.as_pointer()))

    return types.void(address, types.float32), generate


@intrinsic
def _write_as_float(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.bitcast(values[0], F32.as_pointer()))

    return types.void(address, types.float32), generate


@device_function
def write_element(elements: Bytes, index: int, storage: int, value: float) -> None:
    """For FLOAT32 and FLOAT16, whose columns lie in order."""
    if storage == FLOAT32:
        _write_as_float(elements + 4 * index, value)
    else:
        _write_as_half(elements + 2 * index, value)
