"""The configs of FP8 and MXFP4 checkpoints."""

import re

from phalanx_shard.quantization.methods.fields import ConfigFields
from phalanx_shard.quantization.schemes import HEAD, LINEAR, Quantization, Scheme


def fp8(config: ConfigFields) -> Quantization:
    """By tensor as AutoFP8 writes it, by channel as FBGEMM does, or by block as DeepSeek and transformers do."""
    config.choice("fmt", ("e4m3",), "e4m3")
    config.choice("expert_dtype", ("fp8",), "fp8")
    config.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    rows, inputs = config.block("weight_block_size") if config.values.get("weight_block_size") else (None, 0)
    skipped = [HEAD, *config.substrings("modules_to_not_convert", "ignored_layers")]
    unused = ["activations", *["the KV cache"] * bool(config.values.get("kv_cache_scheme"))]
    return Quantization("fp8", [(LINEAR, Scheme("fp8", 8, inputs, rows))], skipped=skipped, unused=unused)


def mxfp4(config: ConfigFields) -> Quantization:
    """As transformers writes it: only the experts, stacked."""
    patterns = [(re.compile(r".*\.experts\."), Scheme("mxfp4", 4, 32))]
    return Quantization("mxfp4", patterns, skipped=config.substrings("modules_to_not_convert"))
