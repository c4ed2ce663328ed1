"""What an image of a given size becomes in a prompt. It follows the model's own processor, which the shards run."""

import math
from collections.abc import Callable
from typing import NamedTuple

from phalanx.internal import shard_pb2 as pb

_MOST_ASPECT_RATIO = 200  # of an image that is cut into patches
_MOST_TILED_PIXELS = 4096  # on a side


class ImageText(NamedTuple):
    text: str  # in place of the placeholder
    tokens: int  # how many of its tokens stand for the image's features
    grid_width: int = 0  # if those are a grid whose rows and columns have positions of their own


def lay_out(layout: pb.ImageLayout, width: int, height: int, token_text: Callable[[int], str]) -> ImageText:
    """Raises ValueError for a shape that the model does not take."""
    token = token_text(layout.token_id)
    if layout.HasField("tiles"):
        return _tiles(layout.tiles, width, height, token)
    if layout.HasField("grid"):
        columns, rows = _grid(layout.grid, width, height)
        return ImageText(token * (columns * rows), columns * rows, columns)
    start, end = token_text(layout.placeholder_id), token_text(layout.square.end_id)
    return ImageText(f"\n\n{start}{token * layout.square.tokens}{end}\n\n", layout.square.tokens)


def _tiles(tiles: pb.ImageTiles, width: int, height: int, token: str) -> ImageText:
    """Tile after tile, each with its place, and then the whole image as one more."""
    columns, rows = _tile_counts(tiles, width, height) if tiles.splits else (1, 1)
    border, features = "<fake_token_around_image>", token * tiles.tokens
    whole = f"{border}<global-img>{features}{border}"
    if columns * rows == 1:
        return ImageText(whole, tiles.tokens)
    lines = (
        "".join(f"{border}<row_{row + 1}_col_{column + 1}>{features}" for column in range(columns)) + "\n"
        for row in range(rows)
    )
    return ImageText(f"{''.join(lines)}\n{whole}", tiles.tokens * (columns * rows + 1))


def _tile_counts(tiles: pb.ImageTiles, width: int, height: int) -> tuple[int, int]:
    """The processor rounds at each of up to three resizings, and so must this."""

    def with_long_side(length: int) -> tuple[int, int]:
        ratio = width / height
        return (length, int(length / ratio)) if width >= height else (int(length * ratio), length)

    if tiles.longest_side:
        width, height = (
            side if side == tiles.longest_side else max(side + side % 2, 1)
            for side in with_long_side(tiles.longest_side)
        )
        if max(width, height) > _MOST_TILED_PIXELS:
            width, height = (max(side, 1) for side in with_long_side(_MOST_TILED_PIXELS))
    width, height = with_long_side(math.ceil(max(width, height) / tiles.side) * tiles.side)
    if not width * height:
        raise ValueError("is too narrow for this model")
    return math.ceil(width / tiles.side), math.ceil(height / tiles.side)


def _grid(grid: pb.ImageGrid, width: int, height: int) -> tuple[int, int]:
    """The nearest whole number of cells on each side, with an area within the model's bounds."""
    if max(width, height) > _MOST_ASPECT_RATIO * min(width, height):
        raise ValueError(f"has one side over {_MOST_ASPECT_RATIO} times the other")
    sides, cell = (width, height), grid.cell_side
    columns, rows = (round(side / cell) for side in sides)
    if columns * rows * cell**2 > grid.most_pixels:
        shrinking = math.sqrt(width * height / grid.most_pixels)
        columns, rows = (max(math.floor(side / shrinking / cell), 1) for side in sides)
    elif columns * rows * cell**2 < grid.least_pixels:
        growth = math.sqrt(grid.least_pixels / (width * height))
        columns, rows = (math.ceil(side * growth / cell) for side in sides)
    return columns, rows
