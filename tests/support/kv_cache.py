"""What every backend's narrow KV caches must do with values at the edges of their range."""

import math

import torch
from torch.testing import assert_close

from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.interface import AttentionSpec


def check_extreme_values(kernels, cache_dtype):
    """Each sequence has one token, so attention gives back its cached value, and NaN if its key is not finite."""
    spec, values = AttentionSpec(20, (0,), 1.0), torch.zeros(4, 20)
    values[1, :2], values[2, 0], values[3, 19] = torch.tensor([1e6, -1e6]), 3.0, math.nan
    qkv = torch.cat([torch.ones(4, 20), values.abs(), values], dim=1).to(kernels.device)
    cache = kernels.new_cache(spec, 5, cache_dtype)
    batch = Batch.of([Chunk([0], 0, [block]) for block in range(1, 5)], kernels.device)
    actual = kernels.attend(kernels.rotate_and_cache(qkv, None, cache, spec, batch), cache, spec, batch).cpu()
    largest = torch.finfo(torch.float16).max if cache_dtype == torch.float16 else math.inf
    assert_close(actual[:3], values[:3].clamp(-largest, largest), rtol=0.02, atol=0)
    assert actual[3].isnan().all()
