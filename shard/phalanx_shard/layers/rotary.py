"""Rotary position embeddings (RoPE): the cos/sin table, with each type of scaling."""

import math

import torch
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.kernels.interface import PackedWeight
from phalanx_shard.loader.rope_config import Rope
from phalanx_shard.loader.weight_loader import WeightLoader


def rotary_table(loader: WeightLoader, rope: Rope, head_size: int = 0) -> Tensor:
    """[positions, rotated dimensions]: the cosines, then the sines. In float32 throughout, as models were trained."""
    head_size, length = head_size or loader.config.head_size, loader.config.context_tokens
    turning = int(head_size * rope["partial_rotary_factor"])
    size = head_size if rope["rope_type"] == "proportional" else turning
    theta = rope["rope_theta"]
    if rope["rope_type"] == "dynamic":
        theta *= (1 + rope["factor"] * (length / loader.config.max_positions - 1)) ** (size / (size - 2))
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2).float() / size)
    magnitude = 1.0
    match rope["rope_type"]:
        case "linear":
            frequencies /= rope["factor"]
        case "proportional":  # the whole head's frequencies, of which the low ones stand still
            frequencies /= rope["factor"]
            frequencies[turning // 2 :] = 0
        case "llama3":
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            stretched = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
            frequencies = frequencies.lerp(frequencies / rope["factor"], stretched)
        case "yarn":
            frequencies = frequencies.lerp(frequencies / rope["factor"], _yarn_stretch(rope, size))
            magnitude = _yarn_magnitude(rope)
        case "longrope":
            name = "long_factor" if length > rope["original_max_position_embeddings"] else "short_factor"
            if len(rope[name]) != len(frequencies):
                raise FatalError(f"config.json: {name} must have {len(frequencies)} entries")
            frequencies /= torch.tensor(rope[name])
            magnitude = math.sqrt(1 + math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"]))
    if rope["rope_type"] in ("yarn", "longrope"):
        magnitude = rope.get("attention_factor", magnitude)
    angles = torch.arange(length).float().outer(frequencies)
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude).to(loader.kernels.device)


def query_scales(loader: WeightLoader, rope: Rope) -> PackedWeight | None:
    """[positions, 1], if the model sharpens its attention each time that a position passes its original context."""
    if not (beta := rope.get("llama_4_scaling_beta")):
        return None
    contexts = torch.arange(loader.config.context_tokens) // rope["original_max_position_embeddings"]
    return loader.kernels.pack(1 + beta * contexts[:, None].float().log1p(), None)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / max(high - low, 1e-3)).clamp(0, 1)


def _yarn_stretch(rope: Rope, size: int) -> Tensor:
    """0 for the pairs that turn often within the original context, and 1 for those that hardly do."""

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), rope["rope_theta"])

    low, high = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(torch.arange(size // 2).float(), max(low, 0), min(high, size - 1))


def _yarn_magnitude(rope: Rope) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
