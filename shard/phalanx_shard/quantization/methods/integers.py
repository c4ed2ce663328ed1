"""The configs of GPTQ, of AWQ, and of auto-round, which stores its weights as one of those does."""

import re

from phalanx_shard.quantization.methods.fields import ConfigFields
from phalanx_shard.quantization.schemes import HEAD, LINEAR, Quantization, Scheme, Storage

_PACKINGS: dict[str, Storage] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_ROTATIONS = ("rotation", "rotation_config", "hadamard_config", "spinquant_config", "transform_config")


def gptq(config: ConfigFields) -> Quantization:
    """As AutoGPTQ, GPTQModel and auto-round write it."""
    config.forbid("is_marlin_format", "Marlin's layout")
    config.choice("pack_dtype", ("int32",), "int32")
    key = "checkpoint_format" if config.values.get("checkpoint_format") else "format"
    storage = config.choice(key, ("gptq", "gptq_v2"), "gptq")
    patterns = []
    skipped = [] if config.get("lm_head", bool, False) else [HEAD]
    for rule, changes in config.part("dynamic").parts().items():
        if rule.startswith("-:"):
            skipped.append(changes.pattern(rule[2:]))
        else:
            patterns.append((changes.pattern(rule.removeprefix("+:")), _scheme(changes.over(config), storage)))
    return Quantization("gptq", [*patterns, (LINEAR, _scheme(config, storage))], skipped=skipped)


def awq(config: ConfigFields) -> Quantization:
    config.choice("version" if config.values.get("version") else "format", ("gemm",), "gemm")
    if config.values.get("backend") == "llm-awq":
        config.reject("backend", "has a layout of its own, which is not supported")
    values = {"bits": config.values.get("w_bit"), "group_size": config.values.get("q_group_size", 128)}
    values |= {**config.values, "sym": not config.get("zero_point", bool, True), "desc_act": False}
    skipped = [HEAD, *config.substrings("modules_to_not_convert")]
    return Quantization("awq", [(LINEAR, _scheme(ConfigFields(values, config.where), "awq"))], skipped=skipped)


def auto_round(config: ConfigFields) -> Quantization:
    key = "backend" if "backend" in config.values and "packing_format" not in config.values else "packing_format"
    storage = _PACKINGS[config.choice(key, tuple(_PACKINGS), "auto_round:auto_gptq")]
    extras = config.part("extra_config")
    named = {
        layer: None if changes.get("bits", int, 0) >= 16 else _scheme(changes.over(config), storage)
        for layer, changes in extras.parts().items()
    }
    patterns = [(extras.pattern(f".*?(?:{key})"), named[key]) for key in named if not re.fullmatch(r"[\w.]+", key)]
    patterns += [(HEAD, None), (LINEAR, _scheme(config, storage))]
    return Quantization(storage.removesuffix("_v2"), patterns, named)


def _scheme(config: ConfigFields, storage: Storage) -> Scheme:
    for key in _ROTATIONS:
        config.forbid(key, "rotated activations")
    config.forbid("adapter", "an EoRA adapter")
    config.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    config.choice("act_bits", (16, 32), 16)
    bits, group_size = config.choice("bits", (4,) if storage == "awq" else (4, 8)), config.group_size(-1)
    # With static groups, the inputs are only quantized out of order.
    is_reordered = config.get("desc_act", bool, False) and not config.get("static_groups", bool, False)
    return Scheme(storage, bits, group_size, 1, config.get("sym", bool, False), is_reordered and group_size > 0)
