"""GGUF's quantized types: the layout of each, and how its blocks unpack to that layout. Imports no torch.

An unpacker takes bytes as [blocks, bytes of a block], and gives codes and scales with a row for each block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from phalanx_shard.quantization.layout import Layout

Bytes = NDArray[np.uint8]
Unpacked = dict[str, NDArray[Any]]  # by the fields of QuantizedMatrix


class BlockType(NamedTuple):
    layout: Layout  # whose group is one block
    block_bytes: int
    unpack: Callable[[Bytes], Unpacked]


def _fields(packed: Bytes, bits: int, run: int, shift: int = 0) -> Bytes:
    """Each `run` bytes hold several runs of values, the first in the low bits. The values come out shifted left."""
    runs = np.dtype((np.void, run))  # numpy moves these whole, where it would start a loop for each run of bytes
    flat = np.ascontiguousarray(packed).reshape(-1)
    values = np.empty((len(flat) // run, 8 // bits), runs)
    for index in range(8 // bits):
        field = (flat >> index * bits) & (2**bits - 1)
        values[:, index] = (field * np.uint8(2**shift) if shift else field).view(runs)
    return values.view(np.uint8).reshape(len(packed), -1)


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16)


def _legacy(blocks: Bytes, has_offsets: bool = False, has_fifth_bits: bool = False) -> Unpacked:
    codes = _fields(blocks[:, -16:], 4, 16)
    if has_fifth_bits:
        codes |= np.unpackbits(blocks[:, -20:-16].ravel(), bitorder="little").reshape(codes.shape) * np.uint8(16)
    return {"codes": codes, "scales": _half(blocks, 0), **({"offsets": _half(blocks, 2)} if has_offsets else {})}


def _q8_0(blocks: Bytes) -> Unpacked:
    return {"codes": blocks[:, 2:] ^ np.uint8(128), "scales": _half(blocks, 0)}


def _mxfp4(blocks: Bytes) -> Unpacked:
    """The table has the E2M1 values doubled, so the power of two is halved."""
    return {
        "codes": _fields(blocks[:, 1:], 4, 16),
        "scales": np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128),
    }


def _q2_k(blocks: Bytes) -> Unpacked:
    both = _fields(blocks[:, :16], 4, 16).view(np.int8)
    return _with_minimums(blocks, 80, _fields(blocks[:, 16:80], 2, 32), both[:, :16], both[:, 16:])


def _q3_k(blocks: Bytes) -> Unpacked:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32, shift=2)
    sub_scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4, shift=4)
    return {"codes": codes, "scales": _half(blocks, 108), "sub_scales": sub_scales.view(np.int8) - 32}


def _q4_k(blocks: Bytes, has_fifth_bits: bool = False) -> Unpacked:
    """Three words hold 16 numbers of 6 bits. The first 4 of each kind are whole, and the rest fill the gaps."""
    codes = _fields(blocks[:, -128:], 4, 32)
    if has_fifth_bits:
        codes |= _fields(blocks[:, 16:48], 1, 32, shift=4)
    scales, minimums, low_bits = blocks[:, 4:16].view(np.uint32).T

    def eight(first: NDArray[Any], nibbles: NDArray[Any]) -> NDArray[np.int8]:
        return np.stack([first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1).view(np.int8)

    return _with_minimums(blocks, 0, codes, eight(scales, low_bits), eight(minimums, low_bits >> 4))


def _with_minimums(blocks: Bytes, start: int, codes: Bytes, scales: NDArray[Any], minimums: NDArray[Any]) -> Unpacked:
    """A minimum is subtracted, and an offset is added."""
    groups = {"scales": _half(blocks, start), "offsets": -_half(blocks, start + 2)}
    return {"codes": codes, "sub_scales": scales, "sub_offsets": minimums} | groups


def _q6_k(blocks: Bytes) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32, shift=4)
    return {"codes": codes, "scales": _half(blocks, 208), "sub_scales": blocks[:, 192:208].view(np.int8)}


def _iq4_xs(blocks: Bytes) -> Unpacked:
    sub_scales = (_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1, shift=4)).view(np.int8) - 32
    return {"codes": _fields(blocks[:, 8:], 4, 16), "scales": _half(blocks, 0), "sub_scales": sub_scales}


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_layout = partial(Layout, scale_dtype="float16")

DENSE_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
BLOCK_TYPES = {
    "Q8_0": BlockType(_layout(8, 32, zero=128), 34, _q8_0),
    "Q4_0": BlockType(_layout(4, 32, zero=8), 18, _legacy),
    "Q4_1": BlockType(_layout(4, 32, has_offsets=True), 20, partial(_legacy, has_offsets=True)),
    "Q5_0": BlockType(_layout(5, 32, zero=16), 22, partial(_legacy, has_fifth_bits=True)),
    "Q5_1": BlockType(_layout(5, 32, has_offsets=True), 24, partial(_legacy, has_offsets=True, has_fifth_bits=True)),
    "Q2_K": BlockType(_layout(2, 256, has_offsets=True, subgroup_size=16), 84, _q2_k),
    "Q3_K": BlockType(_layout(3, 256, zero=4, subgroup_size=16), 110, _q3_k),
    "Q4_K": BlockType(_layout(4, 256, has_offsets=True, subgroup_size=32), 144, _q4_k),
    "Q5_K": BlockType(_layout(5, 256, has_offsets=True, subgroup_size=32), 176, partial(_q4_k, has_fifth_bits=True)),
    "Q6_K": BlockType(_layout(6, 256, zero=32, subgroup_size=16), 210, _q6_k),
    "IQ4_NL": BlockType(_layout(4, 32, table=_NONLINEAR), 18, _legacy),
    "IQ4_XS": BlockType(_layout(4, 256, subgroup_size=32, table=_NONLINEAR), 136, _iq4_xs),
    "MXFP4": BlockType(Layout(4, 32, "bfloat16", table=_FP4), 17, _mxfp4),
}
TYPE_NAMES = (*DENSE_TYPES, *BLOCK_TYPES)
