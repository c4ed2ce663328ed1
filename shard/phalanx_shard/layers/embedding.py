"""A table split over the ranks by id. It serves as an embedding, as the output head, or as both."""

from torch import Tensor

from phalanx_shard.layers.linear import Projection
from phalanx_shard.layers.rank import Rank


class Embedding:
    def __init__(self, rank: Rank, name: str, num_ids: int) -> None:
        self._kernels, self._group = rank.kernels, rank.group
        self._ids = rank.group.share(num_ids)
        self._widths = [len(rank.group.share(num_ids, peer)) for peer in range(rank.group.size)]
        rows = Projection(name, num_ids, rank.config.hidden_size).part(self._ids)
        self.table = rank.pack(rows.read_weight(rank))

    def __call__(self, ids: Tensor) -> Tensor:
        return self._group.all_reduce(self._kernels.embed(ids, self.table, self._ids.start))

    def logits(self, hidden: Tensor) -> Tensor | None:
        """[rows, ids] in float32 on rank 0, and None on the others."""
        whole = self._group.gather_columns(self._kernels.linear(hidden, self.table), self._widths)
        return None if whole is None else whole.float()


def output_head(rank: Rank, name: str, embedding: Embedding) -> Embedding:
    if rank.config.get("tie_word_embeddings"):
        return embedding
    return Embedding(rank, name, rank.config.vocab_size)
