"""What a layer needs to build itself."""

from dataclasses import dataclass

import torch

from phalanx_shard.checkpoint import Checkpoint
from phalanx_shard.config import ModelConfig
from phalanx_shard.group import Group
from phalanx_shard.kernels.interface import Kernels


@dataclass(frozen=True)
class Rank:
    config: ModelConfig
    checkpoint: Checkpoint
    kernels: Kernels
    group: Group
    weight_dtype: torch.dtype
