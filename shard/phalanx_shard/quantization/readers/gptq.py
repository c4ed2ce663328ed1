"""GPTQ: `qweight` packs the inputs into words, and `qzeros` the outputs. The outputs come last in every tensor."""

from phalanx_shard.loader.tensor_files import FLOATS
from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.readers.stored_slice import StoredSlice, unpack


def read(part: StoredSlice) -> QuantizedMatrix:
    (outputs, inputs), (rows,), bits, tensor = part.shape, part.rows, part.scheme.bits, part.files.tensor
    words = tensor(f"{part.layer}.qweight", (part.words(inputs), outputs), ("I32",))
    scales = tensor(f"{part.layer}.scales", (part.num_groups, outputs), FLOATS)
    zeros = unpack(tensor(f"{part.layer}.qzeros", (part.num_groups, part.words(outputs)), ("I32",)), bits, rows)
    if part.scheme.storage == "gptq":  # the first version stores one less, and 0 wraps round
        zeros = (zeros + 1) & (2**bits - 1)
    groups = part.group_of_input(f"{part.layer}.g_idx")
    return part.matrix(unpack(words.T[rows], bits, part.inputs), scales.T[rows], zeros.T, groups)
