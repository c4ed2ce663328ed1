"""The decoder-only transformer that every built-in family is an instance of: embedding, pre-norm blocks, LM head."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from phalanx_shard.execution.batch import Batch, Grouping
from phalanx_shard.kernels.interface import PackedWeight
from phalanx_shard.layers.attention import Attention
from phalanx_shard.layers.causal_lm import CausalLM
from phalanx_shard.layers.embedding import Embedding
from phalanx_shard.layers.experts import Experts
from phalanx_shard.layers.linear import Linear
from phalanx_shard.layers.lora import LoraLayer
from phalanx_shard.layers.mlp import Mlp
from phalanx_shard.layers.norm import Norm


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | Experts

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual stream is x + residual. The next norm does that addition."""
        x, residual = self.attention_norm(x, residual)
        x, residual = self.mlp_norm(self.attention(x, batch), residual)
        return self.mlp(x, batch), residual


@dataclass(frozen=True)
class SandwichBlock(Block):
    """Each layer's output has a norm too, before it joins the residual stream."""

    after_attention: Norm
    after_mlp: Norm

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x, _ = self.after_attention(self.attention(x, batch), None)
        x, residual = self.mlp_norm(x, residual)
        return self.after_mlp(self.mlp(x, batch), None)[0], residual


class ParallelBlock(Block):
    """Both layers read the same residual stream."""

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        mlp_input, _ = self.mlp_norm(residual, None)
        _, residual = self.mlp_norm(self.attention(x, batch), residual)  # for its addition alone
        return self.mlp(mlp_input, batch), residual


@dataclass(frozen=True)
class Decoder(CausalLM):
    embedding: Embedding
    blocks: list[Block]
    norm: Norm
    head: Embedding
    position_embedding: Embedding | None = None
    embedding_norm: Norm | None = None
    logit_soft_cap: float = 0.0
    group_by_adapter: Callable[[Tensor], Grouping] | None = None  # if there are adapters

    def __call__(self, batch: Batch) -> Tensor:
        if self.group_by_adapter is not None and batch.adapter_of_row is not None:
            batch = replace(batch, by_adapter=self.group_by_adapter(batch.adapter_of_row))
        batch = self.plan_attention(batch)
        x = self.embedding(batch.token_ids)
        if self.embedding_norm is not None:
            x, _ = self.embedding_norm(x, None)
        residual = None if self.position_embedding is None else self.position_embedding(batch.positions)
        for block in self.blocks:
            x, residual = block(x, residual, batch)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor | None:
        return self.head.logits(hidden, self.logit_soft_cap)

    @property
    def attentions(self) -> list[Attention]:
        return [block.attention for block in self.blocks]

    @property
    def projections(self) -> list[PackedWeight]:
        """The matrices that every row is multiplied by."""
        return [weight for each in self._linears for weight in each.weights] + [each.router for each in self.moe_layers]

    @property
    def moe_layers(self) -> list[Experts]:
        return [block.mlp for block in self.blocks if isinstance(block.mlp, Experts)]

    @property
    def lora_layers(self) -> list[LoraLayer]:
        return [each.lora for each in self._linears if each.lora is not None]

    @property
    def weights(self) -> list[PackedWeight]:
        return [*self.projections, *self.tables, *(stack for each in self.moe_layers for stack in (each.up, each.down))]

    @property
    def _linears(self) -> list[Linear]:
        attentions = [layer for each in self.blocks for layer in (each.attention.qkv, each.attention.output)]
        mlps = [each.mlp for each in self.blocks if isinstance(each.mlp, Mlp)]
        return [*attentions, *(layer for mlp in mlps for layer in (mlp.up, mlp.down))]

    @property
    def tables(self) -> list[PackedWeight]:
        """A tied head counts once."""
        return [each.table for each in dict.fromkeys([self.embedding, self.head, self.position_embedding]) if each]
