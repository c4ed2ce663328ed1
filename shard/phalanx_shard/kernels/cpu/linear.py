"""GEMM with packed weights, and embedding look-ups in the same packing."""

from typing import NamedTuple

import torch
from torch import Tensor

from phalanx_shard.kernels.cpu.jit import device_function, inlined
from phalanx_shard.kernels.cpu.memory import allocate
from phalanx_shard.kernels.cpu.pairs import narrow_row
from phalanx_shard.kernels.cpu.program import Matrix, arguments, invoke, row_of
from phalanx_shard.kernels.cpu.simd import LANES, Bytes, Floats, Ints, address_of, copy_row, fma, load, splat, store
from phalanx_shard.kernels.cpu.tiles import (
    PAIRS,
    PANEL,
    PANELS_AT_ONCE,
    TILE_ROWS,
    multiply,
    read_element,
    two_addresses,
)

# Few enough rows that they stay in the second-level cache while the panels stream past.
ROWS_PER_ITEM = 8 * TILE_ROWS
# A lone tile waits on memory and not on arithmetic, and does best with a near look ahead.
_STREAMING_LOOK_AHEAD_BYTES = 1024
_PANELS_PER_COPY = 64


def pack_panels(weight: Tensor) -> Tensor:
    """[out, in] -> [panels, in, PANEL], so that a panel is read front to back. The last one is padded with zeros."""
    out_features, depth = weight.shape
    packed = allocate((-(-out_features // PANEL), depth, PANEL), weight.dtype)
    for target, source in zip(packed.split(_PANELS_PER_COPY), weight.split(_PANELS_PER_COPY * PANEL), strict=True):
        halves = torch.nn.functional.pad(source, (0, 0, 0, -len(source) % PANEL)).reshape(-1, 2, LANES, depth)
        ordered = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
        target.view(ordered.shape).copy_(ordered)
    return packed


def as_pairs(weight: Tensor) -> Tensor:
    """bfloat16 [out, in] -> int32 [out, in / 2], padded with a zero if need be."""
    return torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).contiguous().view(torch.int32)


class Routines(NamedTuple):
    """The code that `quantized.emitter` wrote for a matrix's layout, and its sizes. All are 0 for a dense matrix."""

    prepare: int = 0  # these three are addresses
    multiply: int = 0
    read_output: int = 0
    record_bytes: int = 0
    blocks: int = 0
    blocks_per_group: int = 0


class Panels(NamedTuple):
    """How a packed matrix reaches a kernel."""

    data: Bytes
    panel_bytes: int
    storage: int  # of a dense one
    scales: Floats  # padded to whole panels, or null
    routines: Routines
    input_columns: Ints  # or null
    columns_stride: int  # from group to group, in a grouped product


@device_function
def prepare_row(row: Floats, width: int, panels: Panels, group: int, block: Matrix, member: int, height: int) -> None:
    """Write one of a block's `height` rows in the form that is multiplied with these panels."""
    routines = panels.routines
    if routines.prepare:
        columns = address_of(panels.input_columns + group * panels.columns_stride)
        records, stride = address_of(block.data) + member * routines.record_bytes, height * routines.record_bytes
        invoke(routines.prepare, (address_of(row), columns, routines.blocks, records, stride))
    elif panels.storage == PAIRS:
        narrow_row(row, width, row_of(block, member))
    else:
        copy_row(row, row_of(block, member), width)


class PrepareArguments(NamedTuple):
    x: Matrix
    panels: Panels
    blocks: Matrix  # of ROWS_PER_ITEM rows


def prepare(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, panels, blocks = arguments(PrepareArguments, address)
    for row in range(first, end):
        start = row - row % ROWS_PER_ITEM
        block = Matrix(row_of(blocks, start), blocks.stride, blocks.width)
        prepare_row(row_of(x, row), x.width, panels, 0, block, row - start, min(rows - start, ROWS_PER_ITEM))


@inlined
def multiply_panels(x: Matrix, rows: int, panels: Panels, first: int, count: int, y: Matrix) -> None:
    """y[:rows, : count * PANEL] = a prepared block of rows @ these adjacent panels."""
    routines, start, runs = panels.routines, address_of(panels.data) + first * panels.panel_bytes, two_addresses()
    if routines.multiply:
        for index in range(count):
            panel, outputs = start + index * panels.panel_bytes, address_of(y.data + index * PANEL)
            blocks, per_group = routines.blocks, routines.blocks_per_group
            invoke(routines.multiply, (address_of(x.data), rows, panel, blocks, per_group, outputs, 4 * y.stride))
        return
    look_ahead = _STREAMING_LOOK_AHEAD_BYTES if rows <= TILE_ROWS else panels.panel_bytes
    # A few rows cut the panels into stretches and go through them side by side. The last stretch may be shorter.
    at_once = PANELS_AT_ONCE[rows] if rows < len(PANELS_AT_ONCE) else 1
    stretch = (count + at_once - 1) // at_once
    for index in range(stretch):
        runs[0] = start + index * panels.panel_bytes
        runs[1] = runs[0] + look_ahead
        panel_y = Matrix(y.data + index * PANEL, y.stride, PANEL)
        multiply(x, rows, runs, x.width, panels.storage, panel_y, (count - index + stretch - 1) // stretch, stretch)


class LinearArguments(NamedTuple):
    x: Matrix  # prepared, unless the panels take plain rows
    panels: Panels
    bias: Floats  # padded to whole panels, or null
    y: Matrix  # its rows have room for whole panels
    columns: int


def linear(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, panels, bias, y, columns = arguments(LinearArguments, address)
    num_panels, scales = (y.width + PANEL - 1) // PANEL, panels.scales
    first_panel, end_panel = column * num_panels // columns, (column + 1) * num_panels // columns
    outputs = Matrix(row_of(y, first) + first_panel * PANEL, y.stride, y.width)
    inputs = Matrix(row_of(x, first), x.stride, x.width)
    multiply_panels(inputs, end - first, panels, first_panel, end_panel - first_panel, outputs)
    if address_of(scales) or address_of(bias):
        for row in range(first, end):
            for lane in range(first_panel * PANEL, end_panel * PANEL, LANES):
                factors = load(scales + lane) if address_of(scales) else splat(1.0)
                terms = load(bias + lane) if address_of(bias) else splat(0.0)
                store(row_of(y, row) + lane, fma(load(row_of(y, row) + lane), factors, terms))


class CopyArguments(NamedTuple):
    x: Matrix
    y: Matrix


def copy_rows(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, y = arguments(CopyArguments, address)
    for row in range(first, end):
        copy_row(row_of(x, row), row_of(y, row), x.width)


class EmbedArguments(NamedTuple):
    ids: Ints
    first_id: int
    num_ids: int
    panels: Panels
    y: Matrix
    stored: Matrix  # a row for each thread, as deep as the panels


def embed(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    ids, first_id, num_ids, panels, y, stored = arguments(EmbedArguments, address)
    routines, columns, weights = panels.routines, panels.input_columns, row_of(stored, thread)
    for row in range(first, end):
        index, target = ids[row] - first_id, row_of(y, row)
        if not 0 <= index < num_ids:
            for depth in range(y.width):
                target[depth] = 0.0
            continue
        panel = panels.data + index // PANEL * panels.panel_bytes
        if routines.read_output:
            blocks, per_group = routines.blocks, routines.blocks_per_group
            invoke(routines.read_output, (address_of(panel), blocks, per_group, index % PANEL, address_of(weights)))
        else:
            for depth in range(stored.width):
                weights[depth] = read_element(panel, depth, index % PANEL, panels.storage)
        scale = panels.scales[index] if address_of(panels.scales) else 1.0
        for depth in range(stored.width):
            place = columns[depth] if address_of(columns) else depth
            if place >= 0:
                target[place] = scale * weights[depth]
