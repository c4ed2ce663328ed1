"""What stays on the device from step to step, by slot: block tables and last sampled tokens.

A step sends only its changes, and one packed array from which the device puts its batch together.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx_shard.execution.batch import NO_ADAPTER, Batch
from phalanx_shard.execution.sequence import Ints, StepWork
from phalanx_shard.execution.transfers import upload

Packed = TypeVar("Packed", Tensor, NDArray[np.int32])


class BatchShape(NamedTuple):
    """A step's own sizes, or a graph's, to which it is padded."""

    rows: int
    sequences: int
    # If 1, every row is presented as a sequence of its own. All rows' keys are cached before any row attends, so that
    # works for the tokens of a draft too.
    max_query_tokens: int

    @staticmethod
    def of(work: StepWork) -> "BatchShape":
        return BatchShape(len(work.token_ids), len(work.slots), int(work.counts.max()))

    @property
    def packed_size(self) -> int:
        return int(_layout(self.rows, self.sequences)[-1].stop)

    def pack(self, work: StepWork) -> NDArray[np.int32]:
        """Padding has token 0 at position 0, in the null slot."""
        packed = np.zeros(self.packed_size, np.int32)
        token_ids, positions, sequence_of_row, adapters, flags, rope_positions, slots, first_rows = self.parts(packed)
        rows, sequences = len(work.token_ids), len(work.slots)
        owners = np.arange(sequences).repeat(work.counts)
        token_ids[:rows] = work.token_ids
        positions[:rows] = np.arange(rows) + (work.first_positions - work.first_rows[:-1])[owners]
        adapters[:rows], adapters[rows:] = work.adapters[owners], NO_ADAPTER
        rope_positions[:rows] = positions[:rows] + work.rope_shifts[owners]
        if work.state_flags is not None:
            flags[:rows] = work.state_flags
        if self.max_query_tokens == 1:
            first_rows[:] = np.arange(self.rows + 1)
            sequence_of_row[:], slots[:rows] = first_rows[:-1], work.slots[owners]
        else:
            sequence_of_row[:rows], sequence_of_row[rows:] = owners, self.sequences - 1
            slots[:sequences] = work.slots
            first_rows[:sequences], first_rows[sequences:] = work.first_rows[:-1], rows
        return packed

    def parts(self, packed: Packed) -> list[Packed]:
        return [packed[part] for part in _layout(self.rows, self.sequences)]


@lru_cache(maxsize=256)
def _layout(rows: int, sequences: int) -> list[slice]:
    parts, start = [], 0
    for size in [rows] * 6 + [sequences, sequences + 1]:
        parts.append(slice(start, start + size))
        start += -(-size // 4) * 4  # Triton compiles anew for a pointer that is not a multiple of 16 bytes
    return parts


class DeviceState:
    def __init__(self, device: torch.device, num_groups: int = 1) -> None:
        self.device = device
        self.is_fixed = False  # graphs hold its addresses
        self._block_tables = torch.zeros(num_groups, 1, 1, dtype=torch.int32, device=device)
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=device)

    def reserve(self, num_slots: int, num_columns: int) -> None:
        """Grows to at least this size. A GPU does so once, in warm-up."""
        have = self._block_tables.shape[1:]
        if num_slots <= have[0] and num_columns <= have[1]:
            return
        if self.is_fixed:
            raise RuntimeError(f"the step needs {num_slots} slots of {num_columns} blocks, and graphs have {have}")
        more_slots, more_columns = (
            0 if wanted <= size else max(wanted - size, size)
            for wanted, size in zip((num_slots, num_columns), have, strict=True)
        )
        self._block_tables = torch.nn.functional.pad(self._block_tables, (0, more_columns, 0, more_slots))
        self._last_tokens = torch.nn.functional.pad(self._last_tokens, (0, more_slots))

    def write_blocks(self, entries: Ints) -> None:
        """The entries are [3, n]: slots, places in their tables (column by column), and blocks."""
        if not entries.size:
            return
        slots, places, blocks = entries
        columns, groups = np.divmod(places, len(self._block_tables))
        self.reserve(int(slots.max()) + 1, int(columns.max()) + 1)
        indexes = upload(
            np.ravel_multi_index((groups, slots, columns), self._block_tables.shape), np.int64, self.device
        )
        self._block_tables.view(-1).index_copy_(0, indexes, upload(blocks, np.int32, self.device))

    def note_sampled(self, slots: Ints, token_ids: Tensor) -> None:
        """A slot that comes several times, for a draft, gets any of its tokens."""
        self._last_tokens.index_copy_(0, upload(slots, np.int64, self.device), token_ids)

    def batch(
        self,
        packed: Tensor,
        shape: BatchShape,
        table_width: int | None = None,
        spans: Sequence[tuple[int, int]] = (),
        has_adapters: bool = True,
    ) -> Batch:
        """This only launches, so a graph can hold it."""
        token_ids, positions, sequence_of_row, adapters, flags, rope_positions, slots, first_rows = shape.parts(packed)
        last_tokens = self._last_tokens.index_select(0, slots).index_select(0, sequence_of_row)
        return Batch(
            torch.where(token_ids < 0, last_tokens, token_ids),
            positions,
            sequence_of_row,
            flags,
            first_rows,
            self._block_tables[:, :, :table_width].index_select(1, slots),
            shape.max_query_tokens,
            spans,
            adapters if has_adapters else None,
            rope_positions=rope_positions,
        )
