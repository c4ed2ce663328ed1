"""Self-attention, split over the ranks by query head. A KV head lives on every rank that has a query for it."""

import torch
from torch import Tensor

from phalanx_shard.batch import Batch
from phalanx_shard.kernels.interface import AttentionSpec, KVCache
from phalanx_shard.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from phalanx_shard.layers.rank import Rank


class Attention:
    cache: KVCache

    def __init__(
        self,
        rank: Rank,
        *,
        query: Projection,
        key: Projection,
        value: Projection,
        output: Projection,
        scale: float,
        rotary: Tensor | None = None,
    ) -> None:
        size, group = rank.config.head_size, rank.config.num_heads // rank.config.num_kv_heads
        heads = rank.group.share(rank.config.num_heads)
        first_kv_head, last_kv_head = heads[0] // group, heads[-1] // group
        query_span = range(heads.start * size, heads.stop * size)
        kv_span = range(first_kv_head * size, (last_kv_head + 1) * size)

        self._kernels = rank.kernels
        self.rotary = rotary
        self.spec = AttentionSpec(size, tuple(head // group - first_kv_head for head in heads), scale)
        self.qkv = ColumnParallelLinear(rank, query.part(query_span), key.part(kv_span), value.part(kv_span))
        self.output = RowParallelLinear(rank, output, query_span)

    def allocate_cache(self, num_blocks: int, dtype: torch.dtype) -> None:
        self.cache = self._kernels.new_cache(self.spec, num_blocks, dtype)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        queries = self._kernels.rotate_and_cache(self.qkv(x, batch), self.rotary, self.cache, self.spec, batch)
        return self.output(self._kernels.attend(queries, self.cache, self.spec, batch), batch)
