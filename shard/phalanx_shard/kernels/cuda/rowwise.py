"""Row-wise kernels: embedding, norms, activations, and the sum of an all-reduce. All compute in float32."""

import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.cuda.quantized import operand, unpack
from phalanx_shard.kernels.interface import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    HeadNorms,
    NormSpec,
    PackedWeight,
)

_COLUMNS_PER_PROGRAM = 1024
_SWIGLU_ALPHA, _SWIGLU_LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)
_HEADS_PER_PROGRAM = 8


def embed(ids: Tensor, table: PackedWeight, first_id: int, y: Tensor) -> None:
    data, packing = operand(table)
    _embed[len(ids), triton.cdiv(table.depth, _COLUMNS_PER_PROGRAM)](
        ids,
        data,
        table.scales,
        table.input_columns,
        y,
        first_id,
        table.out_features,
        table.in_features,
        table.depth,
        packing,
        _COLUMNS_PER_PROGRAM,
    )


@triton.jit(do_not_specialize=["ids", "first_id", "num_ids"])
def _embed(
    ids: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    input_columns: tl.tensor,
    y: tl.tensor,
    first_id: int,
    num_ids: int,
    width: int,
    depth: int,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)[None, :]
    entry = tl.load(ids + row + tl.zeros((1, 1), tl.int32)).to(tl.int64) - first_id
    known, exists = (entry >= 0) & (entry < num_ids), columns < depth
    if PACKING is None:
        values = tl.load(table + entry * depth + columns, known & exists, other=0).to(tl.float32)
    else:
        values = unpack(table, entry, known, first, depth, PACKING, COLUMNS)
    if scales is not None:
        values *= tl.load(scales + entry, known, other=0)
    if input_columns is not None:
        columns = tl.load(input_columns + columns, exists, other=-1)
        exists = columns >= 0
    tl.store(y + row * width + columns, values, exists)


def add_and_norm(x: Tensor, residual: Tensor | None, norm: NormSpec) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    y, total = x.new_empty(rows, width), x if residual is None else x.new_empty(rows, width)
    columns = triton.next_power_of_2(width)
    _add_and_norm[(rows,)](
        x,
        x.stride(0),
        residual,
        0 if residual is None else residual.stride(0),
        norm.weight,
        norm.bias,
        float(norm.eps),
        y,
        total,
        width,
        SUBTRACT_MEAN=norm.subtract_mean,
        COLUMNS=columns,
        num_warps=min(max(columns // 512, 1), 16),
    )
    return y, total


@triton.jit
def _add_and_norm(
    x: tl.tensor,
    x_stride: int,
    residual: tl.tensor,
    residual_stride: int,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    y: tl.tensor,
    total: tl.tensor,
    width: int,
    SUBTRACT_MEAN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside, other=0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, other=0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)  # the norm is of the sum as the next layer sees it
        tl.store(total + row * width + columns, rounded, inside)
        values = rounded.to(tl.float32)
    if SUBTRACT_MEAN:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(weight + columns, inside).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(y + row * width + columns, values, inside)


def norm_heads(qkv: Tensor, norms: HeadNorms, spec: AttentionSpec) -> None:
    num_heads = spec.num_query_heads + (len(norms.weights) - 1) * spec.num_written_heads
    _norm_heads[(len(qkv), triton.cdiv(num_heads, _HEADS_PER_PROGRAM))](
        qkv,
        qkv.stride(0),
        norms.weights,
        float(norms.eps),
        spec.num_query_heads,
        spec.num_query_heads + spec.num_written_heads,
        num_heads,
        spec.head_size,
        HEADS=_HEADS_PER_PROGRAM,
        COLUMNS=triton.next_power_of_2(spec.head_size),
    )


@triton.jit
def _norm_heads(
    qkv: tl.tensor,
    stride: int,
    weights: tl.tensor,
    eps: float,
    num_query_heads: int,
    first_value_head: int,
    num_heads: int,
    size: int,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (heads < num_heads) & (columns < size)
    places = qkv + tl.program_id(0).to(tl.int64) * stride + heads * size + columns
    values = tl.load(places, inside, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / size + eps)
    values *= tl.load(
        weights + tl.where(heads < num_query_heads, 0, tl.where(heads < first_value_head, size, 2 * size)) + columns,
        inside,
        other=0,
    )
    tl.store(places, values, inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // 2 if gated else x.shape[1]
    y = x.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _COLUMNS_PER_PROGRAM))
    _activate[grid](x, x.stride(0), y, width, activation.name, gated, _COLUMNS_PER_PROGRAM)
    return y


@triton.jit
def _activate(
    x: tl.tensor,
    x_stride: int,
    y: tl.tensor,
    width: int,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside).to(tl.float32)
    if ACTIVATION == "SILU":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "GELU":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif ACTIVATION == "GELU_TANH":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi).
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "TANH":
        values = 2 * tl.sigmoid(2 * values) - 1
    elif ACTIVATION == "CLAMPED_SWIGLU":
        values = tl.where(values > _SWIGLU_LIMIT, _SWIGLU_LIMIT, values)
        values *= tl.sigmoid(values * _SWIGLU_ALPHA)
    elif ACTIVATION == "SIGMOID":
        values = tl.sigmoid(values)
    else:
        tl.static_assert(ACTIVATION == "RELU")
        values = tl.where(values < 0, 0.0, values)  # unlike a maximum, this passes NaN on
    if GATED:
        up = tl.load(x + row * x_stride + width + columns, inside).to(tl.float32)
        if ACTIVATION == "CLAMPED_SWIGLU":
            up = tl.where(up > _SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.where(up < -_SWIGLU_LIMIT, -_SWIGLU_LIMIT, up)) + 1
        values *= up
    tl.store(y + row * width + columns, values, inside)


def add_in_order(parts: Tensor) -> Tensor:
    """Add up the rows of a contiguous matrix, first to last, and round once."""
    count, width = parts.shape
    y = parts.new_empty(width)
    _add_in_order[(triton.cdiv(width, _COLUMNS_PER_PROGRAM),)](parts, y, width, count, _COLUMNS_PER_PROGRAM)
    return y


@triton.jit
def _add_in_order(parts: tl.tensor, y: tl.tensor, width: int, COUNT: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(parts + columns, columns < width).to(tl.float32)
    for _ in tl.static_range(1, COUNT):
        parts += width
        total += tl.load(parts + columns, columns < width).to(tl.float32)
    tl.store(y + columns, total, columns < width)
