"""FP8: `weight` is float8_e4m3fn, and is multiplied by `weight_scale`, or by `weight_scale_inv` despite its name."""

import torch

from phalanx_shard.loader.tensor_files import FLOATS
from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.readers.stored_slice import StoredSlice


def read(part: StoredSlice) -> QuantizedMatrix:
    name, files = part.name, part.files
    codes = files.tensor(name, part.shape, ("F8_E4M3",))[part.rows][..., part.inputs].view(torch.uint8)
    if (codes | 128).max() == 255:
        part.reject("some of its weights are NaN")
    scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in files else f"{name}_scale"
    scales = part.by_group(scale_name, (*FLOATS, "F8_E8M0"))
    # Older releases of compressed-tensors store them.
    if f"{name}_zero_point" in files and part.by_group(f"{name}_zero_point", ("F8_E4M3", "I8")).float().any():
        part.reject("FP8 weights have no zero points")
    return part.matrix(codes, scales.float(), groups=part.group_of_input(f"{name}_g_idx"))
