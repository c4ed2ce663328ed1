"""Attention's work list, built on the device so that a CUDA graph follows whatever contexts it is replayed with.

A *tile* is some adjacent tokens of one sequence. Its keys lie in *segments*, which start at multiples of a fixed
number of positions. An *item* is a tile and a range of its keys. A tile's first item takes up to a *share* of segments
and folds them itself. If the tile has more, each is an item too, and then every item leaves a *part* for each of its
rows in scratch memory, for a later launch to fold.

The share is an even one of the step's work, or more if the scratch memory would not hold the parts. It decides who
folds a segment and never in what order, so results do not depend on it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.execution.batch import Batch

_ITEM_FIELDS = tl.constexpr(8)
_SPLIT_ROW_FIELDS = tl.constexpr(3)
_ROWS_PER_TURN = tl.constexpr(256)


class WorkList(NamedTuple):
    """All are int32. What lies past the counts is arbitrary."""

    counts: Tensor  # of items, and of split rows
    items: Tensor  # see `read_item`; the long ones come first
    split_rows: Tensor  # see `read_split_row`


def list_work(
    batch: Batch, lengths: range, tile_tokens: int, window: int, segment_keys: int, shares: int, max_parts: int
) -> WorkList:
    """The work of the sequences whose number of rows is in `lengths`, divided into about so many shares."""
    rows, empty = len(batch.positions), batch.positions.new_empty
    work = WorkList(empty(2), empty(rows + max_parts, _ITEM_FIELDS.value), empty(rows, _SPLIT_ROW_FIELDS.value))
    _list_work[(1,)](
        batch.positions,
        batch.positions if batch.last_seen is None else batch.last_seen,
        batch.sequence_of_row,
        batch.first_rows,
        len(batch.block_table),
        lengths.start,
        lengths.stop,
        tile_tokens,
        window or 2**31 - 1,
        segment_keys,
        shares,
        max_parts,
        *work,
        num_warps=8,
    )
    return work


@triton.jit(do_not_specialize=range(12))  # all but the results, so that one variant serves every model and step
def _list_work(
    positions: tl.tensor,
    last_seen: tl.tensor,
    sequence_of_row: tl.tensor,
    first_rows: tl.tensor,
    sequences: int,
    least_length: int,
    length_limit: int,
    tile_tokens: int,
    window: int,
    segment_keys: int,
    shares: int,
    max_parts: int,
    counts: tl.tensor,
    items: tl.tensor,
    split_rows: tl.tensor,
) -> None:
    """One program, which goes over the rows to count the work, to settle the share, and to write the list."""
    used_rows = tl.load(first_rows + sequences)  # the rest are padding
    batch = (positions, sequence_of_row, first_rows, used_rows, last_seen)
    cut = (least_length, length_limit, tile_tokens, window, segment_keys)

    tiles, all_segments = 0, 0
    for first in range(0, used_rows, _ROWS_PER_TURN):
        leads, segments = _tiles_of_rows(first, batch, cut)[:2]
        tiles += tl.sum(leads.to(tl.int32))
        all_segments += tl.sum(tl.where(leads, segments, 0))

    share = tl.maximum(tl.cdiv(all_segments, shares), 1)
    while _count_parts(share, batch, cut) > max_parts:
        share += tl.cdiv(share, 4)

    next_tile, next_item, next_part, next_split_row = 0, tiles, 0, 0
    for first in range(0, used_rows, _ROWS_PER_TURN):
        rows = first + tl.arange(0, _ROWS_PER_TURN)
        leads, segments, sequence, tokens, position, first_key, key_end = _tiles_of_rows(first, batch, cut)
        parts = _parts(segments, share)
        further_items = tl.where(leads, tl.maximum(parts - 1, 0), 0)
        tile, next_tile = _allot(leads.to(tl.int32), next_tile)
        item, next_item = _allot(further_items, next_item)
        part, next_part = _allot(parts, next_part)
        split_row, next_split_row = _allot((parts > 0).to(tl.int32), next_split_row)
        _write(split_rows + split_row * _SPLIT_ROW_FIELDS, (rows, part, parts), parts > 0)

        end = (first_key // segment_keys + share) * segment_keys
        for index in range(tl.max(further_items) + 1):
            # A prompt's last tiles take longest, so they start first.
            place = tl.where(index == 0, tiles - 1 - tile, item + index - 1)
            last = tl.minimum(end, key_end)
            fields = (sequence, rows, tokens, position, first_key, last, part + index, parts)
            _write(items + place * _ITEM_FIELDS, fields, leads & (index <= further_items))
            first_key, end = end, end + segment_keys
    tl.store(counts, next_item)
    tl.store(counts + 1, next_split_row)


@triton.jit
def _tiles_of_rows(first: tl.tensor, batch: tl.tuple, cut: tl.tuple) -> tl.tuple:
    """Whether each row is its tile's first; and that tile's segments, sequence, tokens, first position and keys.

    A row that this list does not cover has no segments.
    """
    positions, sequence_of_row, first_rows, used_rows, last_seen = batch
    least_length, length_limit, tile_tokens, window, segment_keys = cut
    rows = first + tl.arange(0, _ROWS_PER_TURN)
    is_used = rows < used_rows
    sequence = tl.load(sequence_of_row + rows, is_used, other=0)
    start, end = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1)
    is_listed = is_used & (end - start >= least_length) & (end - start < length_limit)
    token = (rows - start) % tile_tokens
    tokens = tl.minimum(end - (rows - token), tile_tokens)
    position = tl.load(positions + rows, is_used, other=0) - token
    first_key = tl.maximum(position + 1, window) - window
    key_end = tl.load(last_seen + rows - token + tokens - 1, is_used, other=0) + 1
    segments = tl.cdiv(key_end, segment_keys) - first_key // segment_keys
    return is_listed & (token == 0), tl.where(is_listed, segments, 0), sequence, tokens, position, first_key, key_end


@triton.jit
def _parts(segments: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.where(segments > share, segments - share + 1, 0)


@triton.jit
def _count_parts(share: tl.tensor, batch: tl.tuple, cut: tl.tuple) -> tl.tensor:
    count = 0
    for first in range(0, batch[3], _ROWS_PER_TURN):
        count += tl.sum(_parts(_tiles_of_rows(first, batch, cut)[1], share))
    return count


@triton.jit
def _allot(sizes: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Where runs of these sizes start if they are laid end to end, and where the last one ends."""
    return start + tl.cumsum(sizes, 0) - sizes, start + tl.sum(sizes)


@triton.jit
def _write(records: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for index in tl.static_range(len(fields)):
        tl.store(records + index, fields[index], mask)


@triton.jit
def read_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The tile's sequence, first row, tokens and first position; the keys' start and end; and where the result goes.

    That is the part of the tile's first row, and how many parts each row has. With none, the result is final.
    """
    item = items + index * _ITEM_FIELDS
    tile = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    return tile, (tl.load(item + 4), tl.load(item + 5)), (tl.load(item + 6), tl.load(item + 7))


@triton.jit
def read_split_row(split_rows: tl.tensor, index: tl.tensor) -> tl.tuple:
    """A row, its first part and its number of parts, which are adjacent and in the order of their keys."""
    split_row = split_rows + index * _SPLIT_ROW_FIELDS
    return tl.load(split_row), tl.load(split_row + 1), tl.load(split_row + 2)
