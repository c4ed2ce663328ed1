"""Attention's tile sizes and pipeline stages, by chip. They come from register and shared-memory counts, not timing."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton

from phalanx.internal.errors import FatalError


class Chip(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # that one program may have
    multiprocessors: int

    @staticmethod
    def of(device: torch.device) -> "Chip":
        if device.type != "cuda":  # the interpreter runs every program in turn, so it gets few
            return Chip(90, 227 << 10, 1)
        gpu = torch.cuda.get_device_properties(device)
        shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
        return Chip(10 * gpu.major + gpu.minor, shared_bytes, gpu.multi_processor_count)


@dataclass(frozen=True)
class AttentionTile:
    lanes: int  # (token, query head) pairs
    warps: int
    stages: int  # the block table's look-up takes half of them, so 3 give keys and values one buffer and 5 give two
    programs_per_multiprocessor: int  # that the work is divided for: twice what fit at once evens out their ends


@dataclass(frozen=True)
class Tiling:
    """As for heads of 128 16-bit numbers. Lanes and keys are powers of two, from 16.

    Only `keys` and `segment_keys` are part of the arithmetic, which is why the two tiles share them.
    """

    small: AttentionTile = AttentionTile(lanes=16, warps=4, stages=5, programs_per_multiprocessor=8)
    large: AttentionTile = AttentionTile(lanes=128, warps=8, stages=5, programs_per_multiprocessor=2)
    keys: int = 64  # per turn of the loop
    segment_keys: int = 512  # a multiple of `keys`
    scratch_bytes: int = 128 << 20  # at most, for the results of segments that wait to be folded

    def fitted(self, dims: int, itemsize: int, group: int) -> "Tiling":
        """Wider heads get fewer keys and lanes, so as to take no more shared memory and registers."""
        widening = max(dims // 128, 1)
        keys, most_lanes = max(self.keys // widening, 16), self.large.lanes // widening
        if itemsize == 4:  # exact float32 products do not use the tensor cores, and need many registers
            keys, most_lanes = 16, 32 // widening
        least_lanes = max(triton.next_power_of_2(group), 16)
        small, large = (
            replace(tile, lanes=max(min(tile.lanes, most_lanes), least_lanes)) for tile in (self.small, self.large)
        )
        return replace(self, small=small, large=large, keys=keys)


# By the shared bytes that they need. The first that fits is taken.
TILINGS = {
    163 << 10: Tiling(),  # A100, H100, B200
    99 << 10: Tiling(keys=32),  # A10, L4, RTX 30 to 50
}


def tiling_for(chip: Chip) -> Tiling:
    for needed_bytes, tiling in TILINGS.items():
        if chip.shared_bytes >= needed_bytes:
            return tiling
    raise FatalError(
        f"the attention kernel needs {min(TILINGS) >> 10} KB of shared memory, as on sm_80 and later, and this "
        f"sm_{chip.capability} GPU has {chip.shared_bytes >> 10} KB: use --kernels reference"
    )
