"""Converts a rank's slice of a quantized layer in safetensors to a QuantizedMatrix, without loss."""

from collections.abc import Callable

from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.readers import awq, compressed_tensors, fp8, gptq, mxfp4
from phalanx_shard.quantization.readers.stored_slice import StoredSlice
from phalanx_shard.quantization.schemes import Storage

READERS: dict[Storage, Callable[[StoredSlice], QuantizedMatrix]] = {
    "gptq": gptq.read,
    "gptq_v2": gptq.read,
    "awq": awq.read,
    "pack-quantized": compressed_tensors.read,
    "int-quantized": compressed_tensors.read,
    "fp8": fp8.read,
    "mxfp4": mxfp4.read,
}
