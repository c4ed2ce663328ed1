"""MXFP4: two E2M1 codes to a byte, and a power of two for every 32, from compressed-tensors or transformers."""

import torch

from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.readers.stored_slice import StoredSlice, unpack


def read(part: StoredSlice) -> QuantizedMatrix:
    name, (*outputs, inputs) = part.name, part.shape
    if f"{name}_blocks" in part.files:
        pairs = part.files.tensor(f"{name}_blocks", (*outputs, part.num_groups, 16), ("U8",)).flatten(-2)
        exponents = part.by_group(f"{name}_scales", ("U8",))
    else:
        pairs = part.files.tensor(f"{name}_packed", (*outputs, inputs // 2), ("U8",))
        exponents = part.by_group(f"{name}_scale", ("U8",))
    # An exponent's bias is 127, like bfloat16's, and the layout's table holds twice each value.
    scales = torch.where(exponents == 0, 2.0**-128, (exponents.to(torch.int16) << 7).view(torch.bfloat16) / 2)
    return part.matrix(unpack(pairs[part.rows], 4, part.inputs), scales, groups=part.group_of_input(f"{name}_g_idx"))
