"""Codes of 2 to 8 bits, packed without waste: 3, 5 and 6 bits are a plane of low bits and a plane of high ones."""

import torch
from torch import Tensor


def plane_bits(bits: int) -> tuple[int, ...]:
    """Each divides 8. The low bits come first."""
    return tuple(each for each in (8, 4, 2, 1) if bits & each)


def to_planes(codes: Tensor, bits: int) -> list[Tensor]:
    """From uint8 [rows, depth] to uint8 [rows, depth * its bits / 8] for each plane. A byte's first code is lowest."""
    planes = []
    for width in plane_bits(bits):
        fields = torch.unflatten(codes & (2**width - 1), 1, (-1, 8 // width)) << _shifts(width, codes.device)
        planes.append(fields.sum(dim=2, dtype=torch.uint8))
        codes = codes >> width
    return planes


def from_planes(side_by_side: Tensor, bits: int) -> Tensor:
    widths = plane_bits(bits)
    planes = side_by_side.tensor_split([side_by_side.shape[1] * widths[0] // bits], dim=1)
    low, *high = (
        (plane[:, :, None] >> _shifts(width, plane.device)).bitwise_and_(2**width - 1).flatten(1)
        for plane, width in zip(planes, widths, strict=False)
    )
    return low | high[0] << widths[0] if high else low


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)
