"""The router's count of an image's tokens, against the processors that the shards run."""

import random

import pytest
import transformers
from PIL import Image

from phalanx.internal import shard_pb2 as pb
from phalanx_router.images.layouts import lay_out


def sizes(count):
    rng = random.Random(0)
    sides = [*(rng.randint(1, 300) for _ in range(count)), *range(30, 35), *range(62, 67), 96, 128]
    return [(rng.choice(sides), rng.choice(sides)) for _ in range(count)]


@pytest.mark.parametrize(("longest", "splits"), [(128, True), (75, True), (0, True), (128, False)])
def test_tiles(longest, splits):
    options = {"size": {"longest_edge": longest or 1}, "do_resize": bool(longest), "do_image_splitting": splits}
    processor = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 32}, **options)
    layout = pb.ImageLayout(tiles=pb.ImageTiles(side=32, tokens=1, longest_side=longest, splits=splits))
    for size in sizes(60):
        made = processor(images=[Image.new("RGB", size)], return_row_col_info=True)
        [[rows]], [[columns]], ours = made["rows"], made["cols"], lay_out(layout, *size, lambda _: "<image>")
        assert ours.tokens == len(made["pixel_values"][0]), size
        assert (f"<row_{rows}_col_{columns}>" in ours.text) == (ours.tokens > 1)


def test_a_grid():
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 900, "longest_edge": 9000})
    layout = pb.ImageLayout(grid=pb.ImageGrid(cell_side=8, least_pixels=900, most_pixels=9000))
    for size in (each for each in sizes(100) if max(each) <= 200 * min(each)):
        [(_, rows, columns)] = processor(images=[Image.new("RGB", size)])["image_grid_thw"]
        assert lay_out(layout, *size, lambda _: "x")[1:] == (rows * columns // 4, columns // 2), size
    with pytest.raises(ValueError, match="over 200 times"):
        lay_out(layout, 201, 1, lambda _: "x")
