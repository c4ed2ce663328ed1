"""Quantized weights on a GPU: how every layout is stored, and how a tile of it is unpacked in registers.

Each array is [blocks or groups along the depth, outputs, ...], so a tile's loads are long and aligned at any depth.
Tensor cores give each of four threads the inputs 2t and 2t + 1 out of every eight. So a block's codes are stored by
thread, and no value has to change its thread between the load and the product.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.interface import PackedWeight
from phalanx_shard.quantization.bit_planes import plane_bits, to_planes
from phalanx_shard.quantization.layout import BLOCK, Layout
from phalanx_shard.quantization.matrix import QuantizedMatrix

_BLOCK = tl.constexpr(BLOCK)
_CODES_PER_SLICE = 1 << 26  # bounds the device's copies while packing


class Arrays(NamedTuple):
    """A kernel takes these as one argument."""

    num_outputs: int
    # int32: 0 to 15. Triton unpacks in the tensor cores' own layout only what comes from loads and constants. With
    # `tl.arange` in its place, every unpacked tile would pass through shared memory.
    counting: Tensor
    low: Tensor  # int16 [blocks, outputs, 2 * low bits]
    high: Tensor | None  # int16 [blocks, outputs, 2 * high bits]
    scales: Tensor  # [groups, outputs], as are the offsets
    offsets: Tensor | None
    sub_scales: Tensor | None  # int8 [subgroups, outputs], as are the sub-offsets
    sub_offsets: Tensor | None


class Packing(NamedTuple):
    """A `Layout`, as the constants that a kernel is compiled for."""

    low_bits: int
    high_bits: int
    group_size: int
    subgroup_size: int
    is_fp8: bool
    zero: int
    has_table: bool
    table_low: int  # int64: entries 0 to 7, plus `zero`, a byte each
    table_high: int

    @staticmethod
    def of(layout: Layout) -> "Packing":
        low, high, *_ = *plane_bits(layout.bits), 0
        zero = 128 if layout.table else layout.zero
        table = bytes(value + zero for value in layout.table)
        halves = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
        return Packing(low, high, layout.group_size, layout.subgroup_size, layout.is_fp8, zero, bool(table), *halves)


class Stored(NamedTuple):
    """A `PackedWeight`'s extras."""

    arrays: Arrays
    packing: Packing
    takes_fp8_rows: bool  # if so, products hand the codes to the tensor cores as they are


def pack(matrix: QuantizedMatrix, bias: Tensor | None, device: torch.device, multiplies_fp8: bool) -> PackedWeight:
    layout, outputs, blocks = matrix.layout, len(matrix), matrix.depth // BLOCK
    planes = [
        torch.empty(blocks, outputs, 2 * bits, dtype=torch.int16, device=device) for bits in plane_bits(layout.bits)
    ]
    step = max(_CODES_PER_SLICE // matrix.depth, 1)
    for first in range(0, outputs, step):
        codes = matrix.codes[first : first + step].to(device)
        by_thread = codes.reshape(-1, blocks, 4, 4, 2).transpose(2, 3).flatten(1)
        for plane, part in zip(planes, to_planes(by_thread, layout.bits), strict=True):
            plane[:, first : first + step] = part.view(torch.int16).view(len(codes), blocks, -1).transpose(0, 1)

    def transposed(part: Tensor) -> Tensor:
        return part.to(device).T.clone(memory_format=torch.contiguous_format)

    optional = (matrix.offsets, matrix.sub_scales, matrix.sub_offsets)
    arrays = Arrays(
        outputs,
        torch.arange(16, dtype=torch.int32, device=device),
        planes[0],
        planes[1] if len(planes) > 1 else None,
        transposed(matrix.scales),
        *(None if part is None else transposed(part) for part in optional),
    )
    columns = None if matrix.input_columns is None else matrix.input_columns.to(device, copy=True).contiguous()
    stored = Stored(arrays, Packing.of(layout), layout.is_fp8 and multiplies_fp8)
    return PackedWeight(arrays.low, bias, outputs, matrix.in_features, None, layout, columns, stored)


def operand(weight: PackedWeight) -> tuple[Tensor | Arrays, Packing | None]:
    """What a kernel takes for any weight, quantized or not."""
    return (weight.data, None) if weight.layout is None else (weight.extras.arrays, weight.extras.packing)


@triton.jit
def unpack(
    arrays: Arrays,
    outputs: tl.tensor,
    is_output: tl.tensor,
    first: int,
    depth: int,
    PACKING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The weights of `outputs` [n, 1] from input `first` on, as float32 [n, DEPTH]. They are zero past the depth."""
    place = (outputs, is_output, first, depth, arrays.num_outputs)
    codes, lifts = _fields(arrays.low, arrays.counting, place, PACKING.low_bits, DEPTH)
    if PACKING.is_fp8:  # the sign, exponent and mantissa go to float32's, whose exponent's bias is 120 more
        values = (codes << 24 - lifts >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    elif PACKING.has_table:
        codes <<= 28 - lifts
        # A mask chooses the half, since `tl.where` would also send the tile through shared memory.
        half = (codes >> 31).to(tl.int64) & (PACKING.table_low ^ PACKING.table_high) ^ PACKING.table_low
        entries = (half >> (codes >> 25 & 56)).to(tl.int32) & 255
        values = _to_float(entries, tl.zeros_like(lifts), PACKING.zero)
    else:
        values = _to_float(codes, lifts, PACKING.zero)
    if arrays.high is not None:
        codes, lifts = _fields(arrays.high, arrays.counting, place, PACKING.high_bits, DEPTH)
        values += _to_float(codes, lifts - PACKING.low_bits, 0)
    scales = _factors(arrays.scales, arrays.sub_scales, place, PACKING, DEPTH)
    if arrays.offsets is not None:
        values = tl.fma(values, scales, _factors(arrays.offsets, arrays.sub_offsets, place, PACKING, DEPTH))
    else:
        values *= scales
    return values


@triton.jit
def _fields(
    plane: tl.tensor, counting: tl.tensor, place: tl.tuple, BITS: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each input's bits, and how far up they lie. They are left there, which saves a shift for each."""
    outputs, is_output, first, depth, num_outputs = place
    blocks = tl.arange(0, DEPTH // _BLOCK)[None, :, None]
    plane += tl.cast(first // _BLOCK, tl.int64) * num_outputs * (2 * BITS)
    plane += (blocks * num_outputs + outputs[:, :, None]) * (2 * BITS) + tl.arange(0, 2 * BITS)[None, None, :]
    words = tl.load(plane, is_output[:, :, None] & (first + blocks * _BLOCK < depth), other=0).to(tl.int32)
    lifts = tl.load(counting + tl.arange(0, 16 // BITS)) * BITS
    words, lifts = tl.broadcast(words[:, :, :, None], lifts[None, None, None, :])
    return _by_input(words & (1 << BITS) - 1 << lifts), _by_input(lifts)


@triton.jit
def _to_float(codes: tl.tensor, lifts: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """codes / 2**lifts - ZERO, by making them a float's mantissa. The chip's own conversion is several times slower."""
    power = 150 - lifts << 23
    return (codes | power).to(tl.float32, bitcast=True) - (power.to(tl.float32, bitcast=True) + ZERO)


@triton.jit
def _by_input(stored: tl.tensor) -> tl.tensor:
    """From [outputs, blocks, words, fields] to [outputs, inputs]."""
    by_thread = tl.reshape(stored, (stored.shape[0], stored.shape[1], 4, 4, 2))
    return tl.reshape(tl.permute(by_thread, (0, 1, 3, 2, 4)), (stored.shape[0], stored.shape[1] * _BLOCK))


@triton.jit
def _factors(
    by_group: tl.tensor, by_subgroup: tl.tensor, place: tl.tuple, PACKING: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    factors = _spread(by_group, place, PACKING.group_size, DEPTH)
    if by_subgroup is not None:
        factors *= _spread(by_subgroup, place, PACKING.subgroup_size, DEPTH)
    return factors


@triton.constexpr_function
def _gcd(first: int, second: int) -> int:
    return math.gcd(first, second)


@triton.jit
def _spread(array: tl.tensor, place: tl.tuple, SIZE: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """float32 [outputs, DEPTH], from an array with an entry for every SIZE inputs."""
    outputs, is_output, first, depth, num_outputs = place
    RUN: tl.constexpr = _gcd(SIZE, DEPTH)
    starts = first + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    values = tl.load(array + starts // SIZE * num_outputs + outputs, is_output & (starts < depth), other=0)
    runs = tl.broadcast_to(values.to(tl.float32)[:, :, None], (outputs.shape[0], DEPTH // RUN, RUN))
    return tl.reshape(runs, (outputs.shape[0], DEPTH))


@triton.jit
def add_fp8_product(
    sums: tl.tensor,
    arrays: Arrays,
    outputs: tl.tensor,
    is_output: tl.tensor,
    first: int,
    depth: int,
    rows: tl.tensor,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """With FP8 `rows` [inputs, n], which are in the stored order and within one group.

    The tensor cores start from zero each time, also because Hopper's keep few bits of an FP8 sum.
    """
    inputs, num_outputs = tl.arange(0, rows.shape[0])[None, :], arrays.num_outputs
    codes = arrays.low.to(tl.pointer_type(tl.float8e4nv)) + tl.cast(first, tl.int64) * num_outputs
    codes += (inputs // _BLOCK * num_outputs + outputs) * _BLOCK + inputs % _BLOCK
    left = tl.load(codes, is_output & (first + inputs < depth), other=0.0)
    scales = tl.load(arrays.scales + first // PACKING.group_size * num_outputs + outputs, is_output, other=0)
    return tl.fma(tl.dot(left, rows), scales.to(tl.float32).broadcast_to(sums.shape), sums)
