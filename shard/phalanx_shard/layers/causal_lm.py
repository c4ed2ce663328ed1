"""The interface of a language model, which built-in families and the Transformers backend implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.internal.cache_groups import count_attention
from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import PackedWeight
from phalanx_shard.layers.attention import PagedAttention
from phalanx_shard.layers.model_cache import ModelCache
from phalanx_shard.layers.pooler import Pooler


class CausalLM(ABC):
    is_recordable = True  # whether a forward pass is only our kernels
    pooler: Pooler | None = None

    @property
    def can_sample(self) -> bool:
        return True

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden states, [rows, hidden_size], the same on every rank."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor | None:
        """[rows, vocabulary] in float32 on rank 0, and None on the others."""

    @property
    @abstractmethod
    def attentions(self) -> Sequence[PagedAttention]: ...

    @property
    @abstractmethod
    def cache(self) -> ModelCache: ...

    @property
    @abstractmethod
    def weights(self) -> list[PackedWeight]:
        """All the base model's matrices."""

    def verify(self) -> None:  # noqa: B027
        """Raises FatalError if the model cannot be served. Runs before the cache is allocated."""

    def plan_attention(self, batch: Batch) -> Batch:
        """Starts a forward pass. Layers that are alike share one plan."""
        for attention in self.attentions:
            batch = attention.plan(batch)
        return batch


def allocate_caches(models: Sequence[CausalLM], blocks_per_group: int, dtype: torch.dtype, num_states: int = 1) -> int:
    """Returns the bytes of all blocks. A draft model follows the first group's table, which may have any block."""
    served, *drafts = (model.cache for model in models)
    all_blocks = blocks_per_group * count_attention(served.groups)
    return served.allocate(blocks_per_group, dtype, num_states) + sum(
        each.allocate(all_blocks, dtype) for each in drafts
    )
