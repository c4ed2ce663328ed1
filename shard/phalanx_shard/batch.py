"""The input of one forward pass: a flat run of tokens from many sequences, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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
        rows = torch.from_numpy(np.array([token_ids, positions, sequence_of_row], np.int32)).to(device).unbind()
        starts = torch.tensor(first_rows, dtype=torch.int32, device=device)
        return Batch(rows[0], rows[1], rows[2], starts, torch.from_numpy(table).to(device), chunks)
