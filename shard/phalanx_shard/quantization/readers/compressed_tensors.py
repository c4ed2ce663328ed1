"""The integers of compressed-tensors: signed bytes in `weight`, or unsigned codes in the words of `weight_packed`."""

import torch
from torch import Tensor

from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.readers.stored_slice import StoredSlice, unpack


def read(part: StoredSlice) -> QuantizedMatrix:
    name, files, bits = part.name, part.files, part.scheme.bits
    if part.scheme.storage == "pack-quantized":
        words = files.tensor(f"{name}_packed", (*part.shape[:-1], part.words(part.shape[-1])), ("I32",))
        codes = unpack(words[part.rows], bits, part.inputs)
        if f"{name}_shape" in files:
            stated = files.tensor(f"{name}_shape", (len(part.shape),), ("I64", "I32")).tolist()
            if stated != list(part.shape):
                part.reject(f"its weight_shape is {stated}, but config.json implies {list(part.shape)}")
    else:
        codes = files.tensor(name, part.shape, ("I8",))[part.rows][..., part.inputs].view(torch.uint8) + 2 ** (bits - 1)
        if bits < 8 and codes.max() >= 2**bits:
            part.reject(f"its weights do not fit in {bits} bits")
    return part.matrix(codes, part.by_group(f"{name}_scale"), _zeros(part), part.group_of_input(f"{name}_g_idx"))


def _zeros(part: StoredSlice) -> Tensor | None:
    """Packed along the outputs, or not. Older releases pack none, and also store those of a symmetric scheme."""
    name, bits = f"{part.name}_zero_point", part.scheme.bits
    if name not in part.files and part.scheme.is_symmetric:
        return None
    if part.files.describe(name).dtype != "I32":
        return part.by_group(name, ("I8",)).int() + (1 << bits - 1)
    words = part.files.tensor(name, (*part.shape[:-2], part.words(part.shape[-2]), part.num_groups), ("I32",))
    return unpack(words[part.rows[:-1]].mT, bits, part.rows[-1]).mT
