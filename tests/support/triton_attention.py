"""Tiles and batches that bring the Triton attention's edge cases within the interpreter's reach."""

from dataclasses import replace

from torch.nn.functional import pad

from phalanx.internal.protocol import NULL_BLOCK
from phalanx_shard.kernels.cuda.attention_tiles import Tiling

SHORT_SEGMENTS = Tiling(keys=16, segment_keys=32)


def padded(batch, rows, sequences, columns):
    """As for a CUDA graph that takes chunks of any length. It needs at least one sequence more than the batch has."""
    more_rows, (old_sequences, old_columns) = rows - len(batch.positions), batch.block_table.shape
    return replace(
        batch,
        token_ids=pad(batch.token_ids, (0, more_rows)),
        positions=pad(batch.positions, (0, more_rows)),
        sequence_of_row=pad(batch.sequence_of_row, (0, more_rows), value=sequences - 1),
        state_flags=pad(batch.state_flags, (0, more_rows)),
        first_rows=pad(batch.first_rows, (0, sequences - old_sequences), value=len(batch.positions)),
        block_tables=pad(
            batch.block_tables, (0, columns - old_columns, 0, sequences - old_sequences), value=NULL_BLOCK
        ),
        max_query_tokens=rows,
    )
