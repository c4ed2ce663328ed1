"""Quantized checkpoints, each with a dense twin that holds its weights as the format's library dequantizes them.

GPTQ and AWQ are written here, and test_reference_weights.py checks their twins against those formats' libraries.
"""

import json
import re
import shutil
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support import checkpoints

# On 2 and 3 shards, attention's output is cut inside a group of 64, and on 3 inside a block of 32 too.
SHAPE = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 24}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
_LINEAR = re.compile(r".*\.(layers|h)\.\d+\..*(?<!\.gate)(?<!expert_gate)\.weight")


@dataclass(frozen=True)
class Format:
    config: dict[str, Any]
    quantize: Any  # (layer's name, weight) -> (its tensors by suffix, the dequantized weight), or None to leave it


def write(directory, form, family="Llama", **overrides):
    """Returns the quantized checkpoint and its twin."""
    twin = checkpoints.write(directory / "twin", family, **SHAPE | overrides)
    quantized = shutil.copytree(twin, directory / "quantized")
    dense, stored = {name: each.clone() for name, each in load_file(twin / "model.safetensors").items()}, {}
    for name, weight in dense.items():
        if weight.dim() == 2:  # so that activations stay near 1
            weight *= 0.5
        layer, matrix = name.removesuffix(".weight"), weight.T if family == "GPT2" and weight.dim() == 2 else weight
        if weight.dim() == 2 and _LINEAR.match(name) and (result := form.quantize(layer, matrix.contiguous())):
            stored |= {f"{layer}.{suffix}": tensor.contiguous() for suffix, tensor in result[0].items()}
            matrix.copy_(result[1])
        else:
            stored[name] = weight
    save_file(dense, twin / "model.safetensors")
    save_file(stored, quantized / "model.safetensors")
    checkpoints.edit_config(quantized, quantization_config=form.config)
    return quantized, twin


def edit_tensors(directory, change):
    tensors = {name: each.clone() for name, each in load_file(directory / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, directory / "model.safetensors")


def _scattered(layer, width, size):
    """Layers with one input have one order, as act-order finds it from their inputs."""
    seed = sum(layer.rpartition(".")[0].encode()) + width
    return (torch.randperm(width, generator=torch.Generator().manual_seed(seed)) // size).int()


def compress(scheme, container, layer, weight, is_reordered=False, scales=torch.bfloat16):
    arguments, (outputs, inputs) = scheme.weights, weight.shape
    groups = _scattered(layer, inputs, arguments.group_size) if is_reordered else torch.arange(inputs)
    order = groups.argsort(stable=True)
    sizes = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, arguments.group_size)}
    height, width = sizes.get(arguments.strategy, arguments.block_structure)
    blocks = pad(weight[:, order], (0, -inputs % width, 0, -outputs % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    if arguments.strategy == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    state = {"weight": weight[:, order], "weight_scale": scale.to(scales), "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(container)
    tensors = compressor.compress(state, scheme)
    stored_scale = tensors["weight_scale"]
    wide = {"weight_scale": stored_scale.float()} if stored_scale.is_floating_point() else {}
    dequantized = compressor.decompress(tensors | wide, scheme)["weight"].float()[:, order.argsort()]
    if is_reordered:  # which the library no longer writes: the codes stay in the inputs' order
        codes = unpack_from_int32(tensors["weight_packed"], arguments.num_bits, weight.shape)[:, order.argsort()]
        tensors |= {"weight_packed": pack_to_int32(codes, arguments.num_bits), "weight_g_idx": groups}
    return tensors, dequantized


def compressed_tensors(container, activations=None, is_reordered=False, scales=torch.bfloat16, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=activations)
    group = json.loads(scheme.model_dump_json())
    group["weights"]["actorder"] = "group" if is_reordered else None
    config = {"quant_method": "compressed-tensors", "format": container, "config_groups": {"group_0": group}}
    config |= {"ignore": ["lm_head", "re:.*gate$"], "quantization_status": "compressed", "sparsity_config": {}}
    return Format(config, partial(compress, scheme, container, is_reordered=is_reordered, scales=scales))


def _mixed(rest, attention):
    """Attention has a scheme of its own, and one of its layers is left dense."""
    left = "model.layers.1.self_attn.k_proj"
    groups = {
        name: form.config["config_groups"]["group_0"] | {"format": form.config["format"], "targets": [target]}
        for name, form, target in [("group_0", rest, "Linear"), ("group_1", attention, "re:.*self_attn")]
    }
    config = rest.config | {"format": "mixed-precision", "config_groups": groups, "ignore": ["lm_head", left]}
    return Format(config, lambda name, w: name != left and (attention if "attn" in name else rest).quantize(name, w))


def _words(codes, bits, order=None):
    """Along the last axis, from a word's lowest bits up."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return ((runs if order is None else runs[..., order]) << torch.arange(0, 32, bits)).sum(-1).int()


def _round(weight, bits, size, is_symmetric, groups=None):
    """Codes [outputs, inputs], scales and zero points [outputs, groups], and the weight that they stand for."""
    top, width = 2**bits - 1, weight.shape[1]
    groups = torch.arange(width) // (size if size > 0 else width) if groups is None else groups
    least, largest = torch.stack([torch.stack(weight[:, groups == g].aminmax(dim=1)) for g in groups.unique()], 2)
    scales = ((largest - least) / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else (-least / scales).round().clamp(0, top)
    if not is_symmetric:
        zeros[0, 0], zeros[1, 0] = 0, top
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros.long(), (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits=4, group_size=64, sym=False, desc_act=False, checkpoint_format="gptq"):
    def quantize(layer, weight):
        width = weight.shape[1]
        size = group_size if group_size > 0 else width
        groups = _scattered(layer, width, size) if desc_act else (torch.arange(width) // size).int()
        codes, scales, zeros, dequantized = _round(weight, bits, size, sym, groups)
        zeros = (zeros - int(checkpoint_format == "gptq")) % 2**bits
        tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits), "scales": scales.T}
        return tensors | {"g_idx": groups}, dequantized

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Format(config | {"checkpoint_format": checkpoint_format}, quantize)


def _awq(layer, weight):
    codes, scales, zeros, dequantized = _round(weight, 4, 64, is_symmetric=False)
    packed = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": packed(codes.T), "qzeros": packed(zeros.T), "scales": scales.T}, dequantized


def _per_layer(config, **changes):
    """The MLP's last layer has 8 bits."""
    narrow, wide = gptq(**changes), gptq(8, 32, **changes)
    return Format(config, lambda layer, weight: (wide if "down_proj" in layer else narrow).quantize(layer, weight))


def fp8_blocks(weight, block=(16, 64)):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
    tensors = {"weight": codes, "weight_scale_inv": scales}
    return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]


def _fp8_by_tensor(layer, weight):
    tensors, dequantized = fp8_blocks(weight, None)
    scales = {"weight_scale": tensors["weight_scale_inv"].view(()), "input_scale": torch.tensor(0.1)}
    return {"weight": tensors["weight"]} | scales, dequantized


def _fp8_by_channel(layer, weight):
    tensors, dequantized = fp8_blocks(weight, (1, weight.shape[1]))
    return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale_inv"]}, dequantized


_DYNAMIC = {"strategy": "token", "dynamic": True}
_W4A16 = partial(compressed_tensors, "pack-quantized", num_bits=4, group_size=64)
_FP8 = partial(compressed_tensors, "float-quantized", _DYNAMIC | {"type": "float"}, type="float")
_WIDE = {"bits": 8, "group_size": 32}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": False, "packing_format": "auto_round"}

FORMATS = {
    "W4A16": _W4A16(),
    "W4A16 asymmetric": _W4A16(symmetric=False),
    "W4A16 act-order": _W4A16(is_reordered=True, scales=torch.float16),
    "W8A16": compressed_tensors("pack-quantized", strategy="channel"),
    "W8A16 asymmetric": compressed_tensors("pack-quantized", group_size=32, symmetric=False),
    "W8A8": compressed_tensors("int-quantized", _DYNAMIC, strategy="channel"),
    "W8A8 asymmetric by tensor": compressed_tensors("int-quantized", _DYNAMIC, strategy="tensor", symmetric=False),
    "W4A8": compressed_tensors("int-quantized", _DYNAMIC, num_bits=4, group_size=64),
    "FP8 dynamic": _FP8(strategy="channel"),
    "FP8 static": _FP8(strategy="tensor"),
    "FP8 ragged blocks": _FP8(strategy="block", block_structure=[128, 128]),
    "MXFP4": compressed_tensors(
        "mxfp4-pack-quantized", num_bits=4, type="float", group_size=32, scale_dtype=torch.uint8
    ),
    "mixed": _mixed(_W4A16(), _FP8(strategy="channel")),
    "fp8 by tensor": Format({"quant_method": "fp8", "activation_scheme": "static"}, _fp8_by_tensor),
    "fp8 by channel": Format({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, _fp8_by_channel),
    "fp8 by block": Format({"quant_method": "fp8", "weight_block_size": [16, 64]}, lambda _, w: fp8_blocks(w)),
    "GPTQ": gptq(sym=True),
    "GPTQ act-order": gptq(desc_act=True),
    "GPTQ short last group": gptq(group_size=128),
    "GPTQ 8 by channel": gptq(8, -1),
    "GPTQ 8 act-order v2": gptq(8, desc_act=True, checkpoint_format="gptq_v2"),
    "GPTQ dynamic": _per_layer(gptq().config | {"dynamic": {"+:.*down_proj": _WIDE}}),
    "auto-round": _per_layer(_AUTO_ROUND | {"extra_config": {".*down_proj": _WIDE}}, checkpoint_format="gptq_v2"),
    "AWQ": Format({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}, _awq),
}
