"""AWQ's GEMM layout: the outputs come last in every tensor, and `qweight` and `qzeros` pack eight to a word."""

import torch
from torch import Tensor

from phalanx_shard.loader.tensor_files import FLOATS
from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.readers.stored_slice import StoredSlice


def read(part: StoredSlice) -> QuantizedMatrix:
    (outputs, inputs), (rows,), tensor = part.shape, part.rows, part.files.tensor
    words = tensor(f"{part.layer}.qweight", (inputs, part.words(outputs)), ("I32",))
    scales = tensor(f"{part.layer}.scales", (part.num_groups, outputs), FLOATS)
    zeros = tensor(f"{part.layer}.qzeros", (part.num_groups, part.words(outputs)), ("I32",))
    return part.matrix(_unpack_rows(words[part.inputs], rows), scales.T[rows], _unpack_rows(zeros, rows))


def _unpack_rows(words: Tensor, rows: slice) -> Tensor:
    """Turns [columns, outputs / 8] into [rows, columns]. A word's low half has the even outputs."""
    first = rows.start // 8
    turned = words.T[first : -(-rows.stop // 8)].contiguous()
    codes = torch.empty(len(turned), 8, len(words), dtype=torch.uint8)
    for output in range(8):
        codes[:, output] = turned >> (output % 2 * 16 + output // 2 * 4)
    return codes.bitwise_and_(15).flatten(0, 1)[rows.start - 8 * first : rows.stop - 8 * first]
