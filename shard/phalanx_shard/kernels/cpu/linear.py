"""Matrix products with packed weights, and embedding look-ups in the same packing."""

from typing import NamedTuple

import torch
from torch import Tensor

from phalanx_shard.kernels.cpu.memory import allocate
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import LANES, Bytes, Floats, Ints, address_of, load, store
from phalanx_shard.kernels.cpu.tiles import PANEL, TILE_ROWS, element_bytes, multiply, read_element

# Few enough rows that they stay in the second-level cache while the panels stream past.
ROWS_PER_ITEM = 8 * TILE_ROWS
# A lone tile waits on memory and not on arithmetic, and does best with a near look ahead.
_STREAMING_LOOK_AHEAD_BYTES = 2048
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


class LinearArguments(NamedTuple):
    x: Matrix
    panels: Bytes
    storage: int
    bias: Floats  # padded to whole panels, or null
    y: Matrix  # its rows have room for whole panels
    columns: int


def linear(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    x, panels, storage, bias, y, columns = arguments(LinearArguments, address)
    num_panels = (y.width + PANEL - 1) // PANEL
    row_bytes = PANEL * element_bytes(storage)
    panel_bytes = x.width * row_bytes
    look_ahead = _STREAMING_LOOK_AHEAD_BYTES if end - first <= TILE_ROWS else panel_bytes
    inputs = Matrix(row_of(x, first), x.stride, x.width)
    for index in range(column * num_panels // columns, (column + 1) * num_panels // columns):
        panel = panels + index * panel_bytes
        outputs = Matrix(row_of(y, first) + index * PANEL, y.stride, PANEL)
        has_bias = address_of(bias) != 0
        if has_bias:
            for row in range(end - first):
                for lane in range(0, PANEL, LANES):
                    store(row_of(outputs, row) + lane, load(bias + index * PANEL + lane))
        multiply(inputs, end - first, panel, row_bytes, storage, outputs, has_bias, panel + look_ahead)


class EmbedArguments(NamedTuple):
    ids: Ints
    first_id: int
    num_ids: int
    panels: Bytes
    storage: int
    y: Matrix


def embed(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    ids, first_id, num_ids, panels, storage, y = arguments(EmbedArguments, address)
    row_bytes = PANEL * element_bytes(storage)
    for row in range(first, end):
        index, target = ids[row] - first_id, row_of(y, row)
        panel = panels + index // PANEL * y.width * row_bytes
        for depth in range(y.width):
            inside = 0 <= index < num_ids
            target[depth] = read_element(panel + depth * row_bytes, index % PANEL, storage) if inside else 0.0
