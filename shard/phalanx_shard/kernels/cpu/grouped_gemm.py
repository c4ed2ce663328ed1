"""Grouped GEMM for MoE and LoRA, in which each row has its group's matrix, and MoE top-k routing."""

import math
from typing import NamedTuple

from phalanx_shard.kernels.cpu.jit import device_function
from phalanx_shard.kernels.cpu.linear import ROWS_PER_ITEM, Panels, multiply_panels, prepare_row
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import (
    LANES,
    Floats,
    Ints,
    address_of,
    exp,
    fma,
    lane_sum,
    load_within,
    row_max,
    splat,
    store,
    store_within,
)
from phalanx_shard.kernels.cpu.tiles import PANEL
from phalanx_shard.kernels.interface import LEAST_SHARE


class ChooseArguments(NamedTuple):
    logits: Matrix
    normalize: int
    scales: Floats
    sigmoid_bias: Floats
    num_groups: int
    kept_groups: int
    workspace: Matrix  # a row for each thread: what the experts are ranked by, and then what their groups are
    experts: Ints
    shares: Matrix


def choose_experts(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    logits, normalize, scales, bias, num_groups, kept_groups, workspace, experts, shares = arguments(
        ChooseArguments, address
    )
    ranks, count = row_of(workspace, thread), logits.width
    for row in range(first, end):
        scores, chosen = row_of(logits, row), row_of(shares, row)
        top, sums, kept = row_max(scores, count), splat(0.0), LEAST_SHARE
        for index in range(0, count, LANES):
            values = load_within(scores, index, count, -math.inf)
            powers = 1.0 / (1.0 + exp(0.0 - values)) if address_of(bias) else exp(values - top)
            store_within(
                ranks, index, count, powers + load_within(bias, index, count, 0.0) if address_of(bias) else values
            )
            store_within(scores, index, count, powers)
            sums += powers
        if kept_groups < num_groups:
            _keep_best_groups(ranks, count, num_groups, kept_groups)
        for choice in range(shares.width):
            best = _take_best(ranks, count)
            experts[row * shares.width + choice] = best
            chosen[choice] = scores[best] if address_of(bias) else scores[best] / lane_sum(sums)
            kept += chosen[choice]
        for choice in range(shares.width):
            chosen[choice] /= kept if normalize else 1.0
            chosen[choice] *= scales[experts[row * shares.width + choice]] if address_of(scales) else 1.0


@device_function
def _take_best(ranks: Floats, count: int) -> int:
    best = 0
    for index in range(1, count):
        if ranks[index] > ranks[best]:
            best = index
    ranks[best] = -math.inf
    return best


@device_function
def _keep_best_groups(ranks: Floats, count: int, num_groups: int, kept_groups: int) -> None:
    merits, size = ranks + count, count // num_groups
    for group in range(num_groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        merits[group] = best + second
    for _ in range(kept_groups):
        _take_best(merits, num_groups)
    for expert in range(count):
        if merits[expert // size] != -math.inf:
            ranks[expert] = -math.inf


class GroupingArguments(NamedTuple):
    """How a Grouping reaches a kernel."""

    group_of_row: Ints
    order: Ints
    starts: Ints
    num_groups: int


def group_rows(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    """A counting sort. `starts` first holds the groups' sizes, then their ends, which fall as rows are placed."""
    group_of_row, order, starts, count = arguments(GroupingArguments, address)
    for group in range(count + 1):
        starts[group] = 0
    for row in range(rows):
        if group_of_row[row] >= 0:
            starts[group_of_row[row]] += 1
    for group in range(count):
        starts[group + 1] += starts[group]
    for row in range(rows - 1, -1, -1):
        if group_of_row[row] >= 0:
            starts[group_of_row[row]] -= 1
            order[starts[group_of_row[row]]] = row


class ProductArguments(NamedTuple):
    x: Matrix
    repeats: int  # rows of y for each row of x
    groups: GroupingArguments
    panels: Panels
    bias: Floats
    y: Matrix
    adds: int
    columns: int
    blocks: Matrix  # these two have ROWS_PER_ITEM rows for each thread: its block as it is multiplied, and the results
    sums: Matrix


def grouped_linear(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    """Each group's places in the order are cut into blocks. An item takes the blocks that begin in its places."""
    x, repeats, groups, panels, bias, y, adds, columns, blocks, sums = arguments(ProductArguments, address)
    inputs = Matrix(row_of(blocks, thread * ROWS_PER_ITEM), blocks.stride, blocks.width)
    results = Matrix(row_of(sums, thread * ROWS_PER_ITEM), sums.stride, sums.width)
    for place in range(first, min(end, groups.starts[groups.num_groups])):
        members, group = groups.order + place, groups.group_of_row[groups.order[place]]
        if (place - groups.starts[group]) % ROWS_PER_ITEM:
            continue
        height = min(groups.starts[group + 1] - place, ROWS_PER_ITEM)
        for member in range(height):
            prepare_row(row_of(x, members[member] // repeats), x.width, panels, group, inputs, member, height)
        # A group's outputs may begin and end inside a panel.
        low, high = group * y.width, (group + 1) * y.width
        num_panels = (high - 1) // PANEL + 1 - low // PANEL
        first_panel = low // PANEL + column * num_panels // columns
        end_panel = low // PANEL + (column + 1) * num_panels // columns
        multiply_panels(inputs, height, panels, first_panel, end_panel - first_panel, results)
        start, stop = max(low, first_panel * PANEL), min(high, end_panel * PANEL)
        factors = panels.scales + start if address_of(panels.scales) else panels.scales
        for member in range(height):
            source, target = row_of(results, member) + start % PANEL, row_of(y, members[member]) + (start - low)
            _deliver(source, factors, bias + start if address_of(bias) else bias, target, stop - start, adds)


@device_function
def _deliver(source: Floats, factors: Floats, bias: Floats, target: Floats, width: int, adds: int) -> None:
    for index in range(0, width, LANES):
        values = load_within(source, index, width, 0.0)
        if address_of(factors):
            values *= load_within(factors, index, width, 0.0)
        if address_of(bias):
            values += load_within(bias, index, width, 0.0)
        if adds:
            values += load_within(target, index, width, 0.0)
        store_within(target, index, width, values)


class MixArguments(NamedTuple):
    x: Matrix
    shares: Matrix
    y: Matrix


def mix(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, shares, y = arguments(MixArguments, address)
    for row in range(first, end):
        for index in range(0, y.width, LANES):
            total = splat(0.0)
            for choice in range(shares.width):
                values = load_within(row_of(x, row * shares.width + choice), index, y.width, 0.0)
                total = fma(values, row_of(shares, row)[choice], total)
            store(row_of(y, row) + index, total)
