"""A table split over the ranks by id. It serves as an embedding, as the output head, or as both."""

from dataclasses import replace

import torch
from torch import Tensor

from phalanx_shard.kernels.interface import Activation
from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.rank import Rank


class Embedding:
    def __init__(self, rank: Rank, name: str, num_ids: int, scale: float = 1.0) -> None:
        """The scale is for look-ups only, and not for logits."""
        self._kernels, self._group = rank.kernels, rank.group
        self._ids = rank.group.share(num_ids)
        self._widths = [len(rank.group.share(num_ids, peer)) for peer in range(rank.group.size)]
        rows = Projection(name, num_ids, rank.config.hidden_size).part(self._ids)
        self.table = self._scaled_table = rank.pack(rows.read_weight(rank))
        if scale != 1:
            scales = (
                torch.ones(len(self._ids)).to(rank.kernels.device) if self.table.scales is None else self.table.scales
            )
            rounded = torch.tensor(scale).to(rank.weight_dtype).item()  # as in training
            self._scaled_table = replace(self.table, scales=scales * rounded)

    def __call__(self, ids: Tensor) -> Tensor:
        return self._group.all_reduce(self._kernels.embed(ids, self._scaled_table, self._ids.start))

    def logits(self, hidden: Tensor, soft_cap: float) -> Tensor | None:
        """[rows, ids] in float32 on rank 0, and None on the others."""
        whole = self._group.gather_columns(self._kernels.linear(hidden, self.table), self._widths)
        if whole is None:
            return None
        if soft_cap:  # torch's own tanh does not promise the same bits in every batch
            return self._kernels.activate(whole.float().div_(soft_cap), Activation.TANH, gated=False).mul_(soft_cap)
        return whole.float()


def token_tables(rank: Rank, name: str, head_name: str, scale: float = 1.0) -> tuple[Embedding, Embedding]:
    """The embedding and the output head. As in transformers, a tied table may be stored under either name or both.

    Fine-tuning often leaves a config that ties two tables which have grown apart, and then both are used.
    """
    stored, size, is_tied = rank.checkpoint, rank.config.vocab_size, rank.config.get("tie_word_embeddings")
    if is_tied and f"{head_name}.weight" in stored:
        if f"{name}.weight" in stored:
            is_tied = not stored.differ(f"{name}.weight", f"{head_name}.weight")
        else:
            name = head_name
    embedding = Embedding(rank, name, size, scale)
    return embedding, embedding if is_tied else Embedding(rank, head_name, size)
