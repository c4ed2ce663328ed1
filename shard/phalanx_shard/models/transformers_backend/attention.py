"""Our paged attention as a transformers `AttentionInterface`. The forward context comes as a keyword argument.

Queries, keys and values come as [1, heads, rows, head_size], already rotated. Outputs swap heads and rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import AttentionSpec
from phalanx_shard.layers.attention import PagedAttention

DRY_RUN, PAGED = "phalanx_dry_run", "phalanx"


class UnsupportedAttentionError(Exception):
    pass


class ForwardContext(NamedTuple):
    batch: Batch
    layers: Iterator[PagedAttention]  # in the order that the dry run called them


def _attend(module: Any, *operands: Tensor, phalanx: ForwardContext, **_: Any) -> tuple[Tensor, None]:
    query, key, value = operands[:3]
    qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1).flatten(1)
    output = next(phalanx.layers).attend(qkv, phalanx.batch)
    return output.reshape(1, len(qkv), query.shape[1], -1).contiguous(), None


def _dry_run(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    phalanx: list[AttentionSpec],
    **options: Any,
) -> tuple[Tensor, None]:
    """Notes what a layer asks of its attention, and computes nothing."""
    heads, size = query.shape[1], query.shape[3]
    if value.shape[3] != size:
        raise UnsupportedAttentionError("its values are not as wide as its keys")
    if options.get("s_aux") is not None:
        raise UnsupportedAttentionError("its attention has sinks")
    if not getattr(module, "is_causal", True):
        raise UnsupportedAttentionError("its attention is not causal")
    spec = AttentionSpec(
        size,
        tuple(head * key.shape[1] // heads for head in range(heads)),
        scale=options.get("scaling") or size**-0.5,
        window=0 if attention_mask is None else int(attention_mask),
        soft_cap=options.get("softcap") or 0.0,
    )
    phalanx.append(spec)
    return torch.zeros_like(query).transpose(1, 2).contiguous(), None


def _window_as_mask(local_size: int | None = None, **_: Any) -> Tensor | None:
    """Some models tell their window only to the code that makes masks, so it travels on in the mask's place."""
    return None if local_size is None else torch.full((1, 1, 1, 1), local_size)


AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(DRY_RUN, _dry_run)
AttentionMaskInterface.register(DRY_RUN, _window_as_mask)
