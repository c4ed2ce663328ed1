"""Activations as a quantized product reads them: in the order of the weight's columns, and in FP8 if it takes that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.interface import PackedWeight

_MOST_COLUMNS_PER_PASS = 8192


def prepare_rows(x: Tensor, weight: PackedWeight, group_of_row: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Returns the rows, and each one's scale if they are rounded. That depends on no other row.

    If each group has its own order of columns, there is a row for each of `group_of_row`.
    """
    columns, rounds = weight.input_columns, weight.layout is not None and weight.extras.takes_fp8_rows
    if columns is None and not rounds:
        return x, None
    groups = None if columns is None or len(columns) == 1 else group_of_row
    rows = len(x if groups is None else groups)
    y = x.new_empty(rows, weight.depth, dtype=torch.float8_e4m3fn if rounds else x.dtype)
    scales = x.new_empty(rows, dtype=torch.float32) if rounds else None
    per_pass = min(triton.next_power_of_2(weight.depth), _MOST_COLUMNS_PER_PASS)
    _prepare_rows[(rows,)](
        x, x.stride(0), rows // len(x), columns, groups, y, scales, weight.depth, per_pass, num_warps=8
    )
    return y, scales


@triton.jit(do_not_specialize=["repeats", "groups"])
def _prepare_rows(
    x: tl.tensor,
    x_stride: int,
    repeats: int,
    columns: tl.tensor,
    groups: tl.tensor,
    y: tl.tensor,
    scales: tl.tensor,
    depth: int,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += row // repeats * x_stride
    if groups is not None:
        columns += tl.maximum(tl.load(groups + row), 0) * depth
    if scales is not None:
        largest = tl.full((COLUMNS,), 1e-30, tl.float32)
        for first in range(0, depth, COLUMNS):
            values = _gather(x, columns, first + tl.arange(0, COLUMNS), depth)
            largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
        scale = tl.max(largest) / 448  # float8_e4m3fn's largest value
        tl.store(scales + row, scale)
    for first in range(0, depth, COLUMNS):
        places = first + tl.arange(0, COLUMNS)
        values = _gather(x, columns, places, depth)
        if scales is not None:  # in the order in which a block's codes are stored
            by_thread = tl.permute(tl.reshape(values, (COLUMNS // 32, 4, 4, 2)), (0, 2, 1, 3))
            rounded = (tl.reshape(by_thread, (COLUMNS,)).to(tl.float32) * (1 / scale)).to(tl.float8e4nv)
            tl.store(y + row * depth + places, rounded, places < depth)
        else:
            tl.store(y + row * depth + places, values, places < depth)


@triton.jit
def _gather(x: tl.tensor, columns: tl.tensor, places: tl.tensor, depth: int) -> tl.tensor:
    exists = places < depth
    if columns is not None:
        places = tl.load(columns + places, exists, other=-1)
        exists = places >= 0
    return tl.load(x + places, exists, other=0)
