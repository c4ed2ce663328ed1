"""Paged self-attention, tensor parallel by query head. A KV head lives on every rank that has a query for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import AttentionSpec, HeadNorms, Kernels, KVCache
from phalanx_shard.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from phalanx_shard.loader.weight_loader import WeightLoader


@dataclass(frozen=True)
class Heads:
    """A block's attention options: QK norm, RoPE, sliding window, ALiBi. AttentionSpec describes those it shares."""

    scale: float
    norms: HeadNorms | None = None
    rotary: Tensor | None = None
    window: int = 0
    soft_cap: float = 0.0
    alibi_slopes: Sequence[float] = ()  # of all the model's heads


class PagedAttention:
    """A rank's heads of one block, and their KV cache."""

    cache: KVCache

    def __init__(
        self, kernels: Kernels, spec: AttentionSpec, norms: HeadNorms | None = None, rotary: Tensor | None = None
    ) -> None:
        self._kernels = kernels
        self.spec, self.norms, self.rotary = spec, norms, rotary

    def allocate_cache(self, num_blocks: int, dtype: torch.dtype) -> None:
        self.cache = self._kernels.new_cache(self.spec, num_blocks, dtype)

    def plan(self, batch: Batch) -> Batch:
        return self._kernels.plan_attention(self.cache, self.spec, batch)

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        if self.norms is not None:
            self._kernels.norm_heads(qkv, self.norms, self.spec)
        queries = self._kernels.rotate_and_cache(qkv, self.rotary, self.cache, self.spec, batch)
        return self._kernels.attend(queries, self.cache, self.spec, batch)


class Attention(PagedAttention):
    def __init__(
        self,
        loader: WeightLoader,
        query: Projection,
        key: Projection,
        value: Projection,
        output: Projection,
        heads: Heads,
    ) -> None:
        size, group = loader.config.head_size, loader.config.num_heads // loader.config.num_kv_heads
        own = loader.group.share(loader.config.num_heads)
        first_kv_head, last_kv_head = own[0] // group, own[-1] // group
        query_span = range(own.start * size, own.stop * size)
        kv_span = range(first_kv_head * size, (last_kv_head + 1) * size)
        slopes = heads.alibi_slopes[own.start : own.stop]

        spec = AttentionSpec(
            size,
            tuple(head // group - first_kv_head for head in own),
            heads.scale,
            heads.window,
            heads.soft_cap,
            torch.tensor(slopes).to(loader.kernels.device) if slopes else None,
        )
        super().__init__(loader.kernels, spec, heads.norms, heads.rotary)
        self.qkv = ColumnParallelLinear(loader, query.part(query_span), key.part(kv_span), value.part(kv_span))
        self.output = RowParallelLinear(loader, output, query_span)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.qkv(x, batch), batch), batch)
