"""Encoder-decoders. The encoder's output is kept as each block's cross-attention keys and values."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import AttentionSpec, PackedWeight
from phalanx_shard.layers.attention import PagedAttention, Sight
from phalanx_shard.layers.decoder import Block, Decoder
from phalanx_shard.layers.encoder import Encoder
from phalanx_shard.layers.linear import ColumnParallelLinear, Linear, Projection, RowParallelLinear
from phalanx_shard.layers.model_cache import ModelCache
from phalanx_shard.layers.norm import Norm
from phalanx_shard.loader.weight_loader import WeightLoader


class CrossAttention(PagedAttention):
    sight = Sight.ENCODER

    def __init__(
        self,
        loader: WeightLoader,
        query: Projection,
        key: Projection,
        value: Projection,
        output: Projection,
        scale: float,
    ) -> None:
        own, size = loader.group.share(loader.config.num_heads), loader.config.head_size
        super().__init__(loader.kernels, AttentionSpec(size, tuple(range(len(own))), scale))
        self.model_cache_width, span = 2 * len(key.span), range(own.start * size, own.stop * size)
        self._query = ColumnParallelLinear(loader, query.part(span))
        self._key_value = ColumnParallelLinear(loader, key.part(span), value.part(span))
        self._output = RowParallelLinear(loader, output, span)

    @property
    def linears(self) -> list[Linear]:
        return [self._query, self._key_value, self._output]

    def remember(self, encoded: Tensor, batch: Batch) -> None:
        """The batch is the encoder's."""
        kernels, kv = self._kernels, self._key_value(encoded, batch)
        qkv = kernels.join_columns([kv[:, : self._query.out_features], kv])  # the kernel wants queries, and any will do
        kernels.rotate_and_cache(qkv, None, self.cache, self.spec, batch.of_group(self.cache_group))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._output(self._kernels.attend(self._query(x, batch), self.cache, self.spec, self.view(batch)), batch)


@dataclass(frozen=True)
class CrossBlock(Block):
    cross_norm: Norm
    cross_attention: CrossAttention
    is_post_norm: bool = False  # see PostNormBlock

    @property
    def linears(self) -> list[Linear]:
        return [*super().linears, *self.cross_attention.linears]

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None]:
        norms = (self.attention_norm, self.cross_norm, self.mlp_norm)
        for norm, layer in zip(norms, (self.attention, self.cross_attention, self.mlp), strict=True):
            normed, total = norm(x, residual)
            x, residual = layer(normed, batch), normed if self.is_post_norm else total
        return x, residual


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Decoder):
    """Calling it runs the decoder."""

    encoder: Encoder
    logit_bias: Tensor | None = None

    def __post_init__(self) -> None:
        self.encoder.borrow_cache(self._cross_attentions[0])  # which is only filled once the encoder has finished

    def encode(self, batch: Batch) -> Tensor:
        encoded = self.encoder(batch)
        for attention in self._cross_attentions:
            attention.remember(encoded, batch)
        return encoded

    def logits(self, hidden: Tensor) -> Tensor | None:
        logits = super().logits(hidden)
        return logits if logits is None or self.logit_bias is None else logits.add_(self.logit_bias)

    @property
    def attentions(self) -> list[PagedAttention]:
        return [*super().attentions, *self._cross_attentions]

    @property
    def stacks(self) -> list[Decoder]:
        return [self, self.encoder]

    @cached_property
    def cache(self) -> ModelCache:
        return ModelCache(self.embedding.kernels, self.attentions)

    @property
    def projections(self) -> list[PackedWeight]:
        return [*super().projections, *self.encoder.projections]

    @property
    def _cross_attentions(self) -> list[CrossAttention]:
        return [block.cross_attention for block in self.blocks if isinstance(block, CrossBlock)]
