"""The input of one forward pass: a flat run of tokens from many sequences, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx_shard.transfers import upload


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    token_ids: list[int]
    first_position: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class Batch:
    """All tensors are int32. A row is one token; a sequence's rows are adjacent and in order."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    sequence_of_row: Tensor  # [rows], an index into block_table
    first_rows: Tensor  # [sequences + 1]: where each sequence's rows start, and then where the last one's end
    block_table: Tensor  # [sequences, blocks]; what lies past a sequence's last block is never read
    chunks: Sequence[Chunk]  # the same on the host, for kernels that loop over sequences

    @staticmethod
    def of(chunks: Sequence[Chunk], device: torch.device) -> "Batch":
        token_ids: list[int] = []
        positions: list[int] = []
        sequence_of_row: list[int] = []
        first_rows = [0]
        table = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
        for index, (tokens, first, blocks) in enumerate(chunks):
            token_ids += tokens
            positions += range(first, first + len(tokens))
            sequence_of_row += [index] * len(tokens)
            first_rows.append(len(token_ids))
            table[index, : len(blocks)] = blocks
        parts = (token_ids, positions, sequence_of_row, first_rows, table)
        ids, places, owners, starts, block_table = (upload(part, np.int32, device) for part in parts)
        return Batch(ids, places, owners, starts, block_table, chunks)
