"""Finds how a checkpoint is quantized, and what `--quantize` then means."""

import logging
from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_shard.quantization.methods import floats, integers
from phalanx_shard.quantization.methods.compressed_tensors import compressed_tensors
from phalanx_shard.quantization.methods.fields import ConfigFields
from phalanx_shard.quantization.schemes import Quantization

logger = logging.getLogger(__name__)

_METHODS = {
    "compressed-tensors": compressed_tensors,
    "fp8": floats.fp8,
    "fbgemm_fp8": floats.fp8,
    "mxfp4": floats.mxfp4,
    "gptq": integers.gptq,
    "awq": integers.awq,
    "auto-round": integers.auto_round,
}
# Tools that came before `quantization_config`, or do without it: each one's file, a field of it, and its method.
_OWN_FILES = [
    ("quantize_config.json", "bits", "gptq"),
    ("quant_config.json", "w_bit", "awq"),
    ("hf_quant_config.json", "quantization", "modelopt"),
]
# In these AutoAWQ divides the MLP's activations by scales of their own.
_SCALED_BY_AWQ = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")
_METHODS_OF_TGI_NAME = {
    "gptq": ("gptq",),
    "awq": ("awq",),
    "marlin": ("gptq", "awq"),
    "compressed-tensors": ("compressed-tensors",),
}


def find_quantization(path: Path, raw: dict[str, Any]) -> Quantization | None:
    """From a config.json and what it holds. Raises FatalError for what cannot be read."""
    if (found := _find_fields(path, raw)) is None:
        return None
    config, default_method = found
    method = config.get("quant_method", str, default_method).lower()
    if method not in _METHODS:
        raise FatalError(
            f"{path}: the weights are quantized with {method}, and Phalanx reads only {', '.join(_METHODS)}"
        )
    if method == "awq" and raw.get("model_type") in _SCALED_BY_AWQ and config.values.get("provider") != "auto-round":
        raise FatalError(f"{path}: awq scales the activations of {raw['model_type']}, which Phalanx does not support")
    return _METHODS[method](config)


def _find_fields(path: Path, raw: dict[str, Any]) -> tuple[ConfigFields, str] | None:
    """And the method, should they name none."""
    outer = ConfigFields(raw, f"{path}: ")
    for holder in (outer, outer.part("text_config")):
        if (config := holder.part("quantization_config")).values:
            is_bitsandbytes = config.values.get("load_in_4bit") or config.values.get("load_in_8bit")
            return config, "bitsandbytes" if is_bitsandbytes else "an unnamed method"
    if (config := outer.part("compression_config")).values:
        return config, "compressed-tensors"
    for name, key, method in _OWN_FILES:
        if key in (values := read_json(path.with_name(name), optional=True)):
            return ConfigFields(values, f"{path.with_name(name)}: "), method
    return None


def rounding_for(quantize: str | None, quantization: Quantization | None) -> Any:
    """What `--quantize` rounds dense weights to. As in TGI, it may instead name the checkpoint's own format."""
    if quantize in _METHODS_OF_TGI_NAME:
        if quantization is None or quantization.method not in _METHODS_OF_TGI_NAME[quantize]:
            actual = "does not have it" if quantization is None else f"is {quantization.name}"
            raise FatalError(
                f"--quantize {quantize} names a format, but the checkpoint {actual}. Leave the flag out, since "
                "the format is detected, or round the weights with int8, int4 or fp8"
            )
        return None
    if quantize is None or quantization is None or not quantization.schemes:
        return quantize
    if quantize == "fp8" and all(scheme.storage == "fp8" for scheme in quantization.schemes):
        return None
    logger.info(f"--quantize {quantize} rounds only the layers that this {quantization.name} checkpoint left dense")
    return quantize
