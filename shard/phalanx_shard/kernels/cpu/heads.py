"""Moves heads between the columns of one row and rows of their own. Rows are padded here, so that takes a copy."""

from typing import NamedTuple

from phalanx_shard.kernels.cpu.grouped_gemm import GroupingArguments
from phalanx_shard.kernels.cpu.program import Matrix, arguments, row_of
from phalanx_shard.kernels.cpu.simd import copy_row


class MoveArguments(NamedTuple):
    wide: Matrix
    by_head: Matrix
    splits: int


def move_heads(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    wide, by_head, splits = arguments(MoveArguments, address)
    size, heads = by_head.width, wide.width // by_head.width
    for row in range(first, end):
        for head in range(heads):
            among_others, alone = row_of(wide, row) + head * size, row_of(by_head, row * heads + head)
            copy_row(among_others if splits else alone, alone if splits else among_others, size)


def group_heads(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    group_of_row, order, starts, heads = arguments(GroupingArguments, address)
    for head in range(heads + 1):
        starts[head] = head * rows
    for head in range(heads):
        for row in range(rows):
            group_of_row[row * heads + head], order[head * rows + row] = head, row * heads + head
