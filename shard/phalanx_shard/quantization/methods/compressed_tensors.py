"""The config of compressed-tensors, which llm-compressor writes: groups of layers, each with a scheme."""

import re

from phalanx_shard.quantization.methods.fields import ConfigFields
from phalanx_shard.quantization.schemes import EMBEDDING, LINEAR, Quantization, Scheme, Storage

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
_CLASSES = {"Embedding": EMBEDDING, "Linear": LINEAR}


def compressed_tensors(config: ConfigFields) -> Quantization:
    config.part("sparsity_config").choice("format", ("dense",), "dense")
    config.forbid("moe_sparsity_config", "pruned or replaced experts")
    for transform in config.part("transform_config").part("config_groups").parts().values():
        for use in transform.get("apply", list, []):  # those of the weights are already in them
            fields = ConfigFields(use if isinstance(use, dict) else {}, f"{transform.where}apply.")
            fields.choice("location", ("weight_input", "weight_output"))

    groups = config.part("config_groups").parts().values()
    schemes = {target: _scheme(group, config) for group in groups for target in group.strings("targets")}
    # As in the library: names, then regular expressions in their alphabetical order, then classes.
    patterns = [(_pattern(each, config), schemes[each]) for each in sorted(schemes) if each.startswith("re:")]
    patterns += [(pattern, schemes[name]) for name, pattern in _CLASSES.items() if name in schemes]
    has_activations = any(each.values.get(f"{side}_activations") for each in groups for side in ("input", "output"))
    unused = ["activations"] * has_activations + ["the KV cache"] * bool(config.values.get("kv_cache_scheme"))
    skipped = [_pattern(target, config) for target in config.strings("ignore")]
    return Quantization("compressed-tensors", patterns, schemes, skipped, unused)


def _pattern(target: str, config: ConfigFields) -> re.Pattern[str]:
    return _CLASSES.get(target) or config.pattern(target[3:] if target.startswith("re:") else f"{re.escape(target)}$")


def _scheme(group: ConfigFields, config: ConfigFields) -> Scheme | None:
    if not (weights := group.part("weights")).values:
        return None
    container = (group if group.values.get("format") else config).choice("format", _FORMATS)
    kind = weights.choice("type", ("int", "float"), "int")
    storage: Storage
    if kind == "int":
        storage = "pack-quantized" if container == "pack-quantized" else "int-quantized"
    else:
        storage = "mxfp4" if container == "mxfp4-pack-quantized" else "fp8"
        weights.choice("symmetric", (True,), True)
    bits = weights.choice("num_bits", {"fp8": (8,), "mxfp4": (4,)}.get(storage, (4, 8)), 8)
    weights.choice("dynamic", (False,), False)

    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size", int, 0) or None, "group")
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    rows, inputs = int(strategy != "tensor"), weights.group_size() if strategy == "group" else 0
    if strategy == "block":
        rows, inputs = weights.block("block_structure")
    if storage == "mxfp4":
        weights.choice("group_size", (32,))
    elif weights.values.get("scale_dtype") == "torch.uint8":
        weights.reject("scale_dtype", "means MXFP8, which is not supported")
    order = weights.choice("actorder", (False, "weight", "static", True, "group", "dynamic"), False)
    is_reordered = order in (True, "group", "dynamic") and strategy == "group"
    return Scheme(storage, bits, inputs, rows, weights.get("symmetric", bool, True), is_reordered)
