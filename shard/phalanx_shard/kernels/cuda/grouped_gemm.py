"""Grouped GEMM for MoE and LoRA, in which each row has its group's matrix, and MoE top-k routing.

The groups' sizes stay on the device. A grid is large enough for any sizes, and the programs that are left over return.
"""

import triton
import triton.language as tl
from torch import Tensor, float32, int32

from phalanx_shard.execution.batch import Grouping
from phalanx_shard.kernels.cuda.linear import BLOCKS_PER_BAND, multiply, tile_for
from phalanx_shard.kernels.cuda.quantized import operand
from phalanx_shard.kernels.cuda.quantized_rows import prepare_rows
from phalanx_shard.kernels.interface import LEAST_SHARE, ExpertRouting, PackedWeight

_ELEMENTS_PER_PASS = 1024
_LEAST_SHARE = tl.constexpr(LEAST_SHARE)


def choose_experts(logits: Tensor, routing: ExpertRouting) -> tuple[Tensor, Tensor]:
    (rows, width), count = logits.shape, routing.per_row
    experts, shares = logits.new_empty(rows * count, dtype=int32), logits.new_empty(rows, count, dtype=float32)
    _choose_experts[(rows,)](
        logits,
        logits.stride(0),
        routing.sigmoid_bias,
        routing.scales,
        experts,
        shares,
        WIDTH=width,
        COUNT=count,
        NORMALIZE=routing.normalize,
        GROUPS=routing.num_groups,
        KEPT_GROUPS=routing.kept_groups,
        COLUMNS=triton.next_power_of_2(width),
        CHOICES=triton.next_power_of_2(count),
        num_warps=1,
    )
    return experts, shares


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    logits_stride: int,
    sigmoid_bias: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    row, columns, choices = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
    ranks = tl.load(logits + row * logits_stride + columns, columns < WIDTH, other=float("-inf")).to(tl.float32)
    if sigmoid_bias is None:
        scores = tl.exp(ranks - tl.max(ranks))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(ranks)
        ranks = scores + tl.load(sigmoid_bias + columns, columns < WIDTH, other=float("-inf"))
    if KEPT_GROUPS < GROUPS:
        ranks = _keep_best_groups(ranks, columns, WIDTH, GROUPS, KEPT_GROUPS)
    chosen, weights = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    for choice in range(COUNT):
        best = _best(ranks, columns, WIDTH)
        chosen = tl.where(choices == choice, best, chosen)
        weights = tl.where(choices == choice, tl.sum(tl.where(columns == best, scores, 0.0)), weights)
        ranks = tl.where(columns == best, float("-inf"), ranks)
    if NORMALIZE:
        weights /= tl.sum(weights) + _LEAST_SHARE
    if scales is not None:
        weights *= tl.load(scales + chosen)
    tl.store(experts + row * COUNT + choices, chosen, choices < COUNT)
    tl.store(shares + row * COUNT + choices, weights, choices < COUNT)


@triton.jit
def _best(ranks: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where((ranks == tl.max(ranks)) & (columns < WIDTH), columns, WIDTH - 1))  # even if all are NaN


@triton.jit
def _keep_best_groups(
    ranks: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr
) -> tl.tensor:
    groups = columns // (WIDTH // GROUPS)
    merits, kept = tl.full(ranks.shape, float("-inf"), tl.float32), tl.full(ranks.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, ranks, float("-inf"))
        second = tl.max(tl.where(columns == _best(own, columns, WIDTH), float("-inf"), own))
        merits = tl.where(groups == group, tl.max(own) + second, merits)
    for _ in range(KEPT_GROUPS):
        is_kept = groups == _best(merits, columns, WIDTH) // (WIDTH // GROUPS)
        merits, kept = tl.where(is_kept, float("-inf"), merits), tl.where(is_kept, ranks, kept)
    return kept


def group_rows(group_of_row: Tensor, num_groups: int) -> Grouping:
    order, starts = group_of_row.new_empty(len(group_of_row)), group_of_row.new_empty(num_groups + 1)
    _group_rows[(num_groups + 1,)](group_of_row, order, starts, len(order), _ELEMENTS_PER_PASS)
    return Grouping(group_of_row, order, starts)


@triton.jit(do_not_specialize=["group_of_row", "num_rows"])
def _group_rows(
    group_of_row: tl.tensor, order: tl.tensor, starts: tl.tensor, num_rows: int, ROWS: tl.constexpr
) -> None:
    """Each program counts the rows of the groups before its own, and then places its own."""
    group, place = tl.program_id(0), 0
    for first in range(0, num_rows, ROWS):
        rows = first + tl.arange(0, ROWS)
        groups = tl.load(group_of_row + rows, rows < num_rows, other=-1)
        place += tl.sum(((groups >= 0) & (groups < group)).to(tl.int32))
    tl.store(starts + group, place)
    for first in range(0, num_rows, ROWS):
        rows = first + tl.arange(0, ROWS)
        is_member = tl.load(group_of_row + rows, rows < num_rows, other=-1) == group
        tl.store(order + place + tl.cumsum(is_member.to(tl.int32), 0) - 1, rows, is_member)
        place += tl.sum(is_member.to(tl.int32))


def grouped_linear(
    x: Tensor, weight: PackedWeight, grouping: Grouping, onto: Tensor | None, batch_invariant: bool
) -> Tensor:
    rows, groups = len(grouping.order), grouping.num_groups
    outputs, tile = weight.out_features // groups, tile_for(rows // groups, x.itemsize, batch_invariant, weight)
    y = x.new_empty(rows, outputs) if onto is None else onto
    x, x_scales = prepare_rows(x, weight, grouping.group_of_row)
    data, packing = operand(weight)
    most_blocks = min(rows, rows // tile.rows + groups)
    band = min(most_blocks, BLOCKS_PER_BAND)
    grid = (band * triton.cdiv(outputs, tile.outputs), triton.cdiv(most_blocks, band))
    _grouped_linear[grid](
        x,
        x.stride(0),
        x_scales,
        rows // len(x),
        grouping.order,
        grouping.starts,
        groups,
        data,
        weight.scales,
        weight.bias,
        y,
        y.stride(0),
        outputs,
        weight.depth,
        band,
        ADDS=onto is not None,
        GROUPS=triton.next_power_of_2(groups),
        PACKING=packing,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=min(tile.depth, max(16, triton.next_power_of_2(weight.depth))),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or one tile might round between the scale and the addition, and another not
    )
    return y


@triton.jit(do_not_specialize=["repeats", "band"])
def _grouped_linear(
    x: tl.tensor,
    x_stride: int,
    x_scales: tl.tensor,
    repeats: int,
    order: tl.tensor,
    starts: tl.tensor,
    num_groups: int,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    y_stride: int,
    out_features: int,
    depth: int,
    band: int,
    ADDS: tl.constexpr,
    GROUPS: tl.constexpr,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each group's places in the order are cut into blocks, which are numbered through all the groups."""
    block, groups = tl.program_id(1) * band + tl.program_id(0) % band, tl.arange(0, GROUPS)
    exists = groups < num_groups
    blocks = tl.cdiv(tl.load(starts + groups + 1, exists, other=0) - tl.load(starts + groups, exists, other=0), ROWS)
    is_earlier = tl.cumsum(blocks, 0) <= block
    group = tl.sum(is_earlier.to(tl.int32))
    if group >= num_groups:
        return
    places = tl.load(starts + group) + (block - tl.sum(tl.where(is_earlier, blocks, 0))) * ROWS + tl.arange(0, ROWS)
    is_row = (places < tl.load(starts + group + 1))[None, :]
    rows = tl.load(order + places[None, :], is_row, other=0)
    outputs = (tl.program_id(0) // band * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    is_output, weight_rows = outputs < out_features, group * out_features + outputs

    x += (rows // repeats).to(tl.int64) * x_stride
    sums = multiply(weight, weight_rows, is_output, x, is_row, 0, depth, depth, PACKING, DEPTH)
    if x_scales is not None:
        sums *= tl.load(x_scales + rows // repeats, is_row)
    if scales is not None:
        sums *= tl.load(scales + weight_rows, is_output)
    if bias is not None:
        sums += tl.load(bias + weight_rows, is_output).to(tl.float32)
    y += rows.to(tl.int64) * y_stride + outputs
    if ADDS:
        sums += tl.load(y, is_row & is_output).to(tl.float32)
    tl.store(y, sums, is_row & is_output)


def mix(x: Tensor, shares: Tensor) -> Tensor:
    (rows, count), width = shares.shape, x.shape[1]
    y = x.new_empty(rows, width)
    _mix[rows, triton.cdiv(width, _ELEMENTS_PER_PASS)](x, x.stride(0), shares, y, width, count, _ELEMENTS_PER_PASS)
    return y


@triton.jit
def _mix(
    x: tl.tensor, x_stride: int, shares: tl.tensor, y: tl.tensor, width: int, COUNT: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(COUNT):
        values = tl.load(x + (row * COUNT + choice) * x_stride + columns, columns < width)
        total += values.to(tl.float32) * tl.load(shares + row * COUNT + choice).to(tl.float32)
    tl.store(y + row * width + columns, total, columns < width)
