"""The stack of pre-norm blocks that every family so far is an instance of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx_shard.batch import Batch
from phalanx_shard.kernels.interface import PackedWeight
from phalanx_shard.layers.attention import Attention
from phalanx_shard.layers.embedding import Embedding
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import Norm


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual stream is x + residual. The next norm does that addition."""
        x, residual = self.attention_norm(x, residual)
        x, residual = self.mlp_norm(self.attention(x, batch), residual)
        return self.mlp(x), residual


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    blocks: list[Block]
    norm: Norm
    head: Embedding
    position_embedding: Embedding | None = None

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden states, [rows, hidden_size], the same on every rank."""
        x = self.embedding(batch.token_ids)
        residual = None if self.position_embedding is None else self.position_embedding(batch.positions)
        for block in self.blocks:
            x, residual = block(x, residual, batch)
        return self.norm(x, residual)[0]

    @property
    def projections(self) -> list[PackedWeight]:
        layers = ((each.attention.qkv, each.attention.output, each.mlp.up, each.mlp.down) for each in self.blocks)
        return [layer.weight for of_block in layers for layer in of_block]

    @property
    def tables(self) -> list[PackedWeight]:
        """A tied head counts once."""
        return [each.table for each in dict.fromkeys([self.embedding, self.head, self.position_embedding]) if each]

    def allocate_cache(self, num_blocks: int, dtype: torch.dtype) -> int:
        """Returns the bytes that it takes on this rank."""
        for block in self.blocks:
            block.attention.allocate_cache(num_blocks, dtype)
        return self.cache_bytes

    @property
    def cache_bytes(self) -> int:
        return sum(part.nbytes for block in self.blocks for part in block.attention.cache)
