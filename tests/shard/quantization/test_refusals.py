"""What cannot be read is refused by name from the config alone, and damaged tensors get one clear message."""

import json
from copy import deepcopy

import pytest
import torch

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.quantization.methods.detection import rounding_for
from tests.support import checkpoints, quantized
from tests.support.marks import breadth
from tests.support.quantized import FORMATS
from tests.support.ranks import Ranks

LAYER = "model.layers.1.mlp.down_proj"
HADAMARD = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_input"}]}


def read(directory, quantization, **fields):
    config = {"model_type": "llama", "quantization_config": quantization} | fields
    (directory / "config.json").write_text(json.dumps(config))
    return ModelConfig(directory).quantization


def changed(name, weights=None, **changes):
    config = deepcopy(FORMATS[name].config) | changes
    if weights:
        config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, and Phalanx reads only compressed-tensors"),
        ({"load_in_8bit": True}, "quantized with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "quantized with an unnamed method"),
        ({"quant_method": 4}, "quant_method 4 must be a string"),
        ({"quant_method": "gptq"}, "bits is missing"),
        (changed("GPTQ", bits=3), "quantization_config.bits 3 is not supported; Phalanx reads 4, 8"),
        (changed("GPTQ", group_size=0), "group_size 0 must be positive, or -1"),
        (changed("GPTQ", sym="yes"), "must be true or false"),
        (changed("GPTQ", checkpoint_format="marlin"), 'checkpoint_format "marlin" is not supported'),
        (changed("GPTQ", is_marlin_format=True), "Marlin's layout"),
        (changed("GPTQ", pack_dtype="int16"), "pack_dtype"),
        (changed("GPTQ", adapter={"name": "lora"}), "EoRA"),
        (changed("GPTQ", dynamic={"+:.*": {"bits": 2}}), "bits 2 is not supported"),
        (changed("GPTQ", dynamic={"-:(": {}}), "is not a regular expression"),
        (changed("AWQ", version="GEMV"), '"GEMV" is not supported; Phalanx reads gemm'),
        (changed("AWQ", bits=8), "bits 8 is not supported"),
        (changed("AWQ", modules_to_not_convert=[1]), "must be a list of strings"),
        (changed("auto-round", data_type="mx_fp"), 'data_type "mx_fp"'),
        (changed("auto-round", packing_format="auto_round:mlx"), "auto_round:mlx"),
        (changed("auto-round", rotation_config={"block_size": 32}), "rotated activations"),
        (changed("fp8 by block", fmt="e5m2"), "e5m2"),
        (changed("fp8 by block", weight_block_size=[128]), "must be two positive integers"),
        (changed("W4A16", format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (changed("W4A16", format="dense"), 'format "dense" is not supported'),
        (changed("W4A16", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (changed("W4A16", {"num_bits": 3}), "config_groups.group_0.weights.num_bits 3"),
        (changed("W4A16", {"strategy": "tensor_group"}), "tensor_group"),
        (changed("W4A16", config_groups={"W4A16": ["Linear"]}), "must be an object"),
        (
            changed("W4A16", transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}),
            'R4.apply.location "input" is not supported',
        ),
    ],
)
def test_configs(tmp_path, config, message):
    with pytest.raises(FatalError, match=message):
        read(tmp_path, config)


@pytest.mark.parametrize(
    ("model_type", "message"), [("gpt_neox", "scales the activations of gpt_neox"), ("olmoe", "has experts")]
)
def test_architectures(tmp_path, model_type, message):
    with pytest.raises(FatalError, match=message):
        read(tmp_path, changed("AWQ"), model_type=model_type)


def test_modelopt_is_known_by_its_own_file(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(FatalError, match="quantized with modelopt"):
        read(tmp_path, None)


def test_what_is_already_in_the_weights_is_accepted_and_the_rest_is_named(tmp_path):
    config = changed("W8A8", transform_config={"config_groups": {"R1": HADAMARD}}, kv_cache_scheme={"type": "float"})
    assert read(tmp_path, config | {"sparsity_config": {"format": "dense"}}).unused == ["activations", "the KV cache"]
    assert read(tmp_path, None, compression_config=config).name == "compressed-tensors-int8"
    assert read(tmp_path, None, text_config={"quantization_config": changed("AWQ")}).name == "awq-int4"


@pytest.mark.parametrize(
    ("flag", "name", "rounding"),
    [
        ("gptq", "GPTQ", None),
        ("gptq", "auto-round", None),
        ("awq", "AWQ", None),
        ("marlin", "GPTQ", None),
        ("compressed-tensors", "W8A8", None),
        ("fp8", "fp8 by block", None),
        ("fp8", "FP8 dynamic", None),
        ("fp8", "AWQ", "fp8"),
        ("int8", "fp8 by block", "int8"),
    ],
)
def test_quantize_names_the_format_or_rounds_the_rest(tmp_path, flag, name, rounding):
    assert rounding_for(flag, read(tmp_path, changed(name))) == rounding


def test_quantize_must_agree_with_the_checkpoint(tmp_path):
    with pytest.raises(FatalError, match="--quantize gptq names a format, but the checkpoint is awq-int4"):
        rounding_for("gptq", read(tmp_path, changed("AWQ")))
    with pytest.raises(FatalError, match="the checkpoint does not have it"):
        rounding_for("awq", None)


def tensor(suffix, change):
    name = f"{LAYER}.{suffix}"
    return lambda d: quantized.edit_tensors(d, lambda each: each.update({name: change(each[name]).contiguous()}))


def without(suffix):
    return lambda d: quantized.edit_tensors(d, lambda each: each.pop(f"{LAYER}.{suffix}"))


def config(value):
    return lambda d: checkpoints.edit_config(d, quantization_config=value)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("GPTQ", without("qzeros"), f"has no tensor {LAYER}.qzeros"),
        ("GPTQ", config(changed("GPTQ", bits=8)), r"qweight has shape \[16, 192\], but config.json implies \[32, 192"),
        breadth("GPTQ", config(changed("GPTQ", group_size=32)), "scales has shape"),
        breadth("GPTQ", config(changed("AWQ")), "qweight has shape"),
        breadth("GPTQ", config(None), "is stored quantized, but no quantization_config"),
        breadth("GPTQ", tensor("qweight", torch.Tensor.long), "stored as I64, but config.json implies I32"),
        breadth("GPTQ act-order", without("g_idx"), "has no tensor"),
        ("GPTQ act-order", tensor("g_idx", lambda groups: groups + 1), "names a group outside the 5"),
        breadth("AWQ", tensor("scales", lambda scales: scales / 0), f"{LAYER} is damaged.*scales are not finite"),
        breadth("W4A16", tensor("weight_packed", lambda words: words[:-1]), "weight_packed has shape"),
        breadth("W4A16", tensor("weight_shape", lambda shape: shape - 1), r"weight_shape is \[127, 319\]"),
        breadth("W4A16 asymmetric", without("weight_zero_point"), "has no tensor"),
        breadth("W4A8", tensor("weight", lambda codes: codes * 2), "do not fit in 4 bits"),
        breadth("W8A8", without("weight_scale"), "stored as I8 and has no scales"),
        breadth("W8A8", tensor("weight", torch.Tensor.float), "stored as F32, but config.json implies I8"),
        breadth("fp8 by block", tensor("weight_scale_inv", torch.Tensor.t), "weight_scale_inv has shape"),
        breadth("fp8 by tensor", tensor("weight", lambda w: (w.float() * torch.nan).to(w.dtype)), "weights are NaN"),
        breadth("MXFP4", tensor("weight_scale", lambda exponents: exponents | 255), "scales are not finite"),
        breadth("AWQ", lambda d: (file := d / "model.safetensors").write_bytes(file.read_bytes()[:-9]), "truncated"),
    ],
)
def test_tensors(tmp_path, name, damage, message):
    directory, _ = quantized.write(tmp_path, FORMATS[name])
    damage(directory)
    with pytest.raises(FatalError, match=message):
        Ranks(directory)


def test_a_config_that_claims_too_much(tmp_path):
    checkpoints.edit_config(checkpoints.write_llama(tmp_path), quantization_config=changed("AWQ"))
    with pytest.raises(FatalError, match="says awq-int4, but none of its tensors is quantized"):
        Ranks(tmp_path)
