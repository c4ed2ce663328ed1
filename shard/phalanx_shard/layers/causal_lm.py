"""The interface of a causal language model, which built-in families and the Transformers backend implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import PackedWeight
from phalanx_shard.layers.attention import PagedAttention


class CausalLM(ABC):
    is_recordable = True  # whether a forward pass is only our kernels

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
    def weights(self) -> list[PackedWeight]:
        """All the base model's matrices."""

    def verify(self) -> None:  # noqa: B027
        """Raises FatalError if the model cannot be served. Runs before the cache is allocated."""

    def plan_attention(self, batch: Batch) -> Batch:
        """Starts a forward pass. Layers that are alike share one plan."""
        for attention in self.attentions:
            batch = attention.plan(batch)
        return batch

    def allocate_cache(self, num_blocks: int, dtype: torch.dtype) -> int:
        """Returns the bytes that it takes on this rank."""
        for attention in self.attentions:
            attention.allocate_cache(num_blocks, dtype)
        return self.cache_bytes

    @property
    def cache_bytes(self) -> int:
        return sum(part.nbytes for attention in self.attentions for part in attention.cache)


def allocate_caches(models: Sequence[CausalLM], num_blocks: int, dtype: torch.dtype) -> int:
    """A served model and its draft model have the same blocks. Returns the bytes of all."""
    return sum(model.allocate_cache(num_blocks, dtype) for model in models)
