"""How a quantized matrix lies in memory: as panels of two vectors of outputs, each one stream of bytes.

A panel is its groups in order of depth, and a group is its scales, its offsets and then its blocks. A block is its
sub-scales, its sub-offsets, and then the codes of each of the two vectors of outputs.

The codes of a block and a vector are STEPS vectors, in which a lane has one output's four adjacent codes, a byte each.
Narrower codes share those bytes. They are cut into planes of 4, 2 and 1 bits, lowest first, and a plane of n bits
fills n vectors: step s is in vector s % n, at bit s // n * n. FP8 is a row of bytes for each depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from phalanx_shard.quantization.layout import BLOCK, Layout
from phalanx_shard.quantization.matrix import QuantizedMatrix

STEPS = BLOCK // 4
_CODES_PER_COPY = 1 << 19  # so that the passes over them stay in the cache


@dataclass(frozen=True)
class PanelFormat:
    layout: Layout
    lanes: int

    @property
    def planes(self) -> Iterator[tuple[int, int]]:
        """Each one's bits, and the bits below it, which is also the number of vectors before it."""
        bits = self.layout.bits
        return ((width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width)

    @property
    def subgroups(self) -> int:
        """In a block."""
        return BLOCK // self.layout.subgroup_size if self.layout.subgroup_size else 0

    @property
    def scale_bytes(self) -> int:
        """Of one vector of scales."""
        return self.lanes * (4 if self.layout.scale_dtype == "float32" else 2)

    @property
    def group_header_bytes(self) -> int:
        return (1 + self.layout.has_offsets) * 2 * self.scale_bytes

    @property
    def block_header_bytes(self) -> int:
        return (1 + self.layout.has_offsets) * self.subgroups * 2 * self.lanes

    @property
    def code_bytes(self) -> int:
        """Of one vector of outputs in a block."""
        return self.layout.bits * 4 * self.lanes

    @property
    def block_bytes(self) -> int:
        return self.block_header_bytes + 2 * self.code_bytes

    def shape(self, matrix: QuantizedMatrix) -> tuple[int, int]:
        return -(-len(matrix) // (2 * self.lanes)), 2 * self.lanes * matrix.layout.row_bytes(matrix.depth)

    def pack(self, matrix: QuantizedMatrix, panels: Tensor) -> None:
        """Fill uint8 `panels` of `shape`. The last is padded with zeros."""
        width, count = 2 * self.lanes, max(1, _CODES_PER_COPY // (2 * self.lanes * matrix.depth))
        groups = panels.view(len(panels), matrix.scales.shape[1], -1)
        blocks = groups[:, :, self.group_header_bytes :].unflatten(2, (-1, self.block_bytes))

        def by_panel(rows: Tensor) -> Tensor:
            padded = pad(rows, (0, 0, 0, missing)) if (missing := -len(rows) % width) else rows
            return padded.reshape(-1, width, rows.shape[1])

        def place(target: Tensor, parts: list[Tensor | None]) -> None:
            """Each of the parts in turn fills a stretch of the target's last axis, with the outputs innermost."""
            present = [by_panel(part).mT for part in parts if part is not None]
            for stretch, part in zip(target.chunk(len(present), -1), present, strict=True):
                stretch = stretch.view(part.dtype).unflatten(-1, (-1, width))
                stretch.copy_(part.reshape(stretch.shape))

        place(groups[:, :, : self.group_header_bytes], [matrix.scales, matrix.offsets])
        if self.subgroups:
            place(blocks[..., : self.block_header_bytes], [matrix.sub_scales, matrix.sub_offsets])
        targets = blocks[..., self.block_header_bytes :].split(count)
        for target, rows in zip(targets, matrix.codes.split(count * width), strict=True):
            codes = by_panel(rows).contiguous().view(len(target), 2, self.lanes, *target.shape[1:3], BLOCK)
            if not self.layout.is_fp8:
                codes, target = self._as_planes(codes.view(torch.int32)), target.view(torch.int32)
            target.unflatten(-1, (2, -1, self.lanes)).copy_(codes.permute(0, 3, 4, 1, 5, 2))

    def _as_planes(self, steps: Tensor) -> Tensor:
        """int32 [..., STEPS] -> [..., bits]."""
        planes = []
        for width, below in self.planes:
            plane = steps if width == self.layout.bits else steps >> below & (2**width - 1) * 0x01010101
            while (count := plane.shape[-1] // 2) >= width:
                plane = plane[..., :count].add(plane[..., count:], alpha=1 << count)
            planes.append(plane)
        return planes[0] if len(planes) == 1 else torch.cat(planes, -1)
