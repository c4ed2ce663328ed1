"""GEMM with packed weights, and embedding look-ups in the same packing."""

from typing import NamedTuple

import torch
from torch import Tensor

from phalanx_shard.kernels.cpu.jit import inlined
from phalanx_shard.kernels.cpu.memory import allocate
from phalanx_shard.kernels.cpu.pairs import narrow_row
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import LANES, Bytes, Floats, Ints, address_of, fma, load, splat, store
from phalanx_shard.kernels.cpu.tiles import (
    PANEL,
    PANELS_AT_ONCE,
    TILE_ROWS,
    element_bytes,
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


class NarrowArguments(NamedTuple):
    x: Matrix
    words: Matrix


def narrow(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, words = arguments(NarrowArguments, address)
    for row in range(first, end):
        narrow_row(row_of(x, row), x.width, row_of(words, row))


@inlined
def multiply_panels(x: Matrix, rows: int, panels: Bytes, num_panels: int, storage: int, y: Matrix) -> None:
    """y[:rows, : num_panels * PANEL] = x[:rows] @ these adjacent panels."""
    panel_bytes, runs = x.width * PANEL * element_bytes(storage), two_addresses()
    look_ahead = _STREAMING_LOOK_AHEAD_BYTES if rows <= TILE_ROWS else panel_bytes
    # A few rows cut the panels into equal stretches and go through them side by side, and then do the remainder.
    at_once = PANELS_AT_ONCE[rows] if rows < len(PANELS_AT_ONCE) else 0
    gap = num_panels // at_once if at_once else 0
    index = 0
    while index < num_panels:
        runs[0] = address_of(panels) + index * panel_bytes
        runs[1] = runs[0] + look_ahead
        outputs = Matrix(y.data + index * PANEL, y.stride, PANEL)
        multiply(x, rows, runs, x.width, storage, outputs, gap if index < gap else 0)
        index = gap * at_once if index + 1 == gap else index + 1


class LinearArguments(NamedTuple):
    x: Matrix
    panels: Bytes
    storage: int
    scales: Floats  # these two are padded to whole panels, or null
    bias: Floats
    y: Matrix  # its rows have room for whole panels
    columns: int


def linear(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, panels, storage, scales, bias, y, columns = arguments(LinearArguments, address)
    num_panels = (y.width + PANEL - 1) // PANEL
    first_panel, end_panel = column * num_panels // columns, (column + 1) * num_panels // columns
    own_panels = panels + first_panel * x.width * PANEL * element_bytes(storage)
    outputs = Matrix(row_of(y, first) + first_panel * PANEL, y.stride, y.width)
    inputs = Matrix(row_of(x, first), x.stride, x.width)
    multiply_panels(inputs, end - first, own_panels, end_panel - first_panel, storage, outputs)
    if address_of(scales) or address_of(bias):
        for row in range(first, end):
            for lane in range(first_panel * PANEL, end_panel * PANEL, LANES):
                factors = load(scales + lane) if address_of(scales) else splat(1.0)
                terms = load(bias + lane) if address_of(bias) else splat(0.0)
                store(row_of(y, row) + lane, fma(load(row_of(y, row) + lane), factors, terms))


class EmbedArguments(NamedTuple):
    ids: Ints
    first_id: int
    num_ids: int
    panels: Bytes
    panel_bytes: int
    storage: int
    scales: Floats
    y: Matrix


def embed(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    ids, first_id, num_ids, panels, panel_bytes, storage, scales, y = arguments(EmbedArguments, address)
    for row in range(first, end):
        index, target = ids[row] - first_id, row_of(y, row)
        panel = panels + index // PANEL * panel_bytes
        inside = 0 <= index < num_ids
        scale = scales[index] if inside and address_of(scales) else 1.0
        for depth in range(y.width):
            target[depth] = scale * read_element(panel, depth, index % PANEL, storage) if inside else 0.0
