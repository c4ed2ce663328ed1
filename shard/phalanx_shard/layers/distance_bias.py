"""Relative position biases, as T5 and MPNet learn them for buckets of distances."""

import math

import torch
from torch import Tensor

from phalanx_shard.kernels.interface import FLAT_DISTANCES
from phalanx_shard.loader.weight_loader import WeightLoader


def distance_bias(loader: WeightLoader, name: str, max_distance: int, both_ways: bool) -> Tensor:
    """For all the model's heads, as AttentionSpec describes it.

    Half of a direction's buckets are for one distance each. The rest grow by a constant factor up to `max_distance`.
    """
    num_buckets = loader.config.count("relative_attention_num_buckets")
    learned = loader.checkpoint.read(f"{name}.weight", (num_buckets, loader.config.num_heads))
    ahead = torch.arange(-max_distance - FLAT_DISTANCES, max_distance + FLAT_DISTANCES + 1)
    each_way = num_buckets // (1 + both_ways)
    distances, exact = ahead.abs() if both_ways else (-ahead).clamp(min=0), each_way // 2
    growth = (distances.clamp(min=1).float() / exact).log() / math.log(max_distance / exact)
    far = (exact + (growth * (each_way - exact)).long()).clamp(max=each_way - 1)
    buckets = distances.where(distances < exact, far) + each_way * (ahead > 0) * both_ways
    return learned[buckets.to(learned.device)].T.float().contiguous()
