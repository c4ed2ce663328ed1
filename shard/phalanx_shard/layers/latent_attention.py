"""Multi-head latent attention (MLA): the cache holds one small latent per token, which all heads attend to.

The matrices that would expand a latent to each head's key and value are applied to the queries and to the outputs
instead. Prompts take that form too, though expanding would cost them less, so that chunks do not change a bit.
"""

import torch
from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import AttentionSpec, PackedWeight
from phalanx_shard.layers.attention import PagedAttention
from phalanx_shard.layers.linear import ColumnParallelLinear, Linear, Projection, RowParallelLinear
from phalanx_shard.layers.norm import rms_norm
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.quantization.matrix import dense

_HEADS_PER_PASS = 16  # over the cache: as many as a GPU's smallest tile has lanes
_LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps is


class LatentAttention(PagedAttention):
    def __init__(self, loader: WeightLoader, name: str, rotary: Tensor, scale: float) -> None:
        config, own = loader.config, loader.group.share(loader.config.num_heads)
        plain, rotated = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
        latent, value_size = config.count("kv_lora_rank"), config.count("v_head_dim")
        passes = tuple(head // _HEADS_PER_PASS for head in range(len(own)))
        super().__init__(
            loader.kernels, AttentionSpec(rotated + latent, passes, scale, latent_size=latent), None, rotary
        )
        self.model_cache_width, self._rotated = rotated + latent, rotated

        def rotated_first(others: int) -> list[int]:
            """A head's outputs, with RoPE's pairs half their width apart, as the kernels take them."""
            last = range(others, others + rotated)
            return [*([*last[::2], *last[1::2]] if config.get("rope_interleave") else last), *range(others)]

        hidden, bias, size = config.hidden_size, config.get("attention_bias", False), plain + rotated
        rank = config.count("q_lora_rank") if config.get("q_lora_rank") else 0
        down = [Projection(f"{name}.q_a_proj", rank, hidden, bias)] if rank else []
        key = Projection(f"{name}.kv_a_proj_with_mqa", latent + rotated, hidden, bias).reordered(rotated_first(latent))
        self.input = ColumnParallelLinear(loader, key, *down)
        self._latent_norm = rms_norm(loader, f"{name}.kv_a_layernorm", _LATENT_NORM_EPS, width=latent)
        self._query_norm = rms_norm(loader, f"{name}.q_a_layernorm", _LATENT_NORM_EPS, width=rank) if rank else None
        query = Projection(f"{name}.q_b_proj" if rank else f"{name}.q_proj", config.num_heads * size, rank or hidden)
        order = [head * size + output for head in range(len(own)) for output in rotated_first(plain)]
        self.query = ColumnParallelLinear(loader, query.part(_of_heads(own, size)).reordered(order))

        expansion = Projection(f"{name}.kv_b_proj", config.num_heads * (plain + value_size), latent)
        by_head = dense(expansion.part(_of_heads(own, plain + value_size)).read_weight(loader))
        by_head = torch.unflatten(by_head.to(loader.weight_dtype), 0, (len(own), -1))
        self._to_latent = loader.kernels.pack(by_head[:, :plain].mT.flatten(0, 1), None)
        self._from_latent = loader.kernels.pack(by_head[:, plain:].flatten(0, 1), None)
        output = Projection(f"{name}.o_proj", hidden, config.num_heads * value_size, bias)
        self.output = RowParallelLinear(loader, output, _of_heads(own, value_size))

    @property
    def linears(self) -> list[Linear]:
        return [self.input, self.query, self.output]

    @property
    def head_stacks(self) -> tuple[PackedWeight, PackedWeight]:
        """Each has a matrix for every head."""
        return self._to_latent, self._from_latent

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, heads, rotated, size = self._kernels, self.spec.num_query_heads, self._rotated, self.spec.head_size
        narrow = self.input(x, batch)  # the rotated key, the latent, and the queries' own latent if they have one
        latent, _ = self._latent_norm(narrow[:, rotated:size], None)
        source = x if self._query_norm is None else self._query_norm(narrow[:, size:], None)[0]
        queries, by_head = kernels.split_heads(self.query(source, batch), heads), kernels.group_heads(x, heads)
        absorbed = kernels.grouped_linear(queries[:, rotated:], self._to_latent, by_head)
        queries = kernels.merge_heads(kernels.join_columns([queries[:, :rotated], absorbed]), heads)
        mixed = self.attend(kernels.join_columns([queries, narrow[:, :rotated], latent, latent]), batch)
        values = kernels.grouped_linear(kernels.split_heads(mixed, heads), self._from_latent, by_head)
        return self.output(kernels.merge_heads(values, heads), batch)


def _of_heads(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
