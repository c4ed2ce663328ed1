"""Collectives between CPU ranks on one host, through shared memory. They are kernels, so they can be recorded.

Every rank has two mailboxes and a count of its exchanges. In an exchange each rank fills the mailbox that the
count's parity selects, raises its count, and waits for the others'. A rank can be at most one exchange ahead of
another, so nobody overwrites a mailbox that is still being read.
"""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx_shard.distributed.process_group import GroupAbortedError, ProcessGroup
from phalanx_shard.kernels.cpu import atomics
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.cpu.jit import device_function
from phalanx_shard.kernels.cpu.program import ALL_ROWS, Matrix, arguments, matrix, row_of
from phalanx_shard.kernels.cpu.simd import LANES, Floats, Longs, copy_row, load_within, store_within

_MAILBOX_FLOATS = 1 << 18
_HEADER_WORDS = 16  # per rank, so that no two ranks write to one cache line
_COUNT, _ABORTED, _FIRST_CORE, _IS_SHARING = range(4)
_EVERY_RANK = -1


class Mailboxes(NamedTuple):
    headers: Longs
    floats: Floats
    rank: int
    size: int


@device_function
def _mailbox(boxes: Mailboxes, rank: int, exchange: int) -> Floats:
    return boxes.floats + (2 * rank + exchange % 2) * _MAILBOX_FLOATS


@device_function
def _barrier(boxes: Mailboxes) -> bool:
    """Publish this rank's mailbox and wait for the others'. False if this rank was told to give up."""
    own = boxes.headers + boxes.rank * _HEADER_WORDS
    if atomics.read(own + _ABORTED):
        return False
    count = atomics.fetch_add(own + _COUNT, 1) + 1
    for rank in range(boxes.size):
        attempts = 0
        while atomics.read(boxes.headers + rank * _HEADER_WORDS + _COUNT) < count:
            if atomics.read(own + _ABORTED):
                return False
            atomics.back_off(attempts)
            attempts += 1
    return True


class ExchangeArguments(NamedTuple):
    boxes: Mailboxes
    sender: int  # or _EVERY_RANK, to add up what they all send
    source: Matrix
    target: Matrix  # absent on ranks that do not receive
    width: int


def exchange(address: int, column: int, first: int, end: int, rows: int, thread: int) -> None:
    boxes, sender, source, target, width = arguments(ExchangeArguments, address)
    senders = range(boxes.size) if sender == _EVERY_RANK else range(sender, sender + 1)
    for left in range(0, width, _MAILBOX_FLOATS):
        span = min(width - left, _MAILBOX_FLOATS)
        for top in range(0, rows, _MAILBOX_FLOATS // span):
            height = min(rows - top, _MAILBOX_FLOATS // span)
            count = boxes.headers[boxes.rank * _HEADER_WORDS + _COUNT]
            if senders.start <= boxes.rank < senders.stop:
                for row in range(height):
                    copy_row(row_of(source, top + row) + left, _mailbox(boxes, boxes.rank, count) + row * span, span)
            if not _barrier(boxes):
                return
            for row in range(height if target.width else 0):
                output = row_of(target, top + row) + left
                for index in range(0, span, LANES):
                    values = load_within(_mailbox(boxes, senders.start, count) + row * span, index, span, 0.0)
                    for rank in range(senders.start + 1, senders.stop):  # in rank order on every rank
                        values += load_within(_mailbox(boxes, rank, count) + row * span, index, span, 0.0)
                    store_within(output, index, span, values)


class SharedMemoryProcessGroup(ProcessGroup):
    def __init__(self, rank: int, size: int, rendezvous_path: Path, kernels: CpuKernels) -> None:
        super().__init__(rank, size)
        self._kernels = kernels
        header_bytes = 8 * _HEADER_WORDS * size
        total_bytes = header_bytes + 4 * _MAILBOX_FLOATS * 2 * size
        with rendezvous_path.open("r+b") as file:
            file.truncate(total_bytes)
            pages = mmap.mmap(file.fileno(), total_bytes)
        headers = np.ndarray((size, _HEADER_WORDS), np.int64, pages)
        self._headers, self._header = headers, headers[rank]
        self._header[_FIRST_CORE] = kernels.pool.planner.first_core
        kernels.pool.planner.other_ranks = self
        self._boxes = Mailboxes(headers.ctypes.data, headers.ctypes.data + header_bytes, rank, size)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._exchange(_EVERY_RANK, x, x, *x.shape)
        return x

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        if self.rank > 0:
            for sender in range(1, self.size):
                self._exchange(sender, x, None, len(x), widths[sender])
            return None
        whole = self._kernels.scratch.rows(len(x), sum(widths))
        own, *others = whole.split_with_sizes(widths, dim=1)
        own.copy_(x)
        for sender, part in enumerate(others, start=1):
            self._exchange(sender, None, part, *part.shape)
        return whole

    def broadcast(self, ids: Tensor) -> Tensor:
        words = ids.view(torch.float32)[None]  # copied bit for bit, never added
        self._exchange(0, words, words, *words.shape)
        if self._header[_ABORTED]:
            raise GroupAbortedError
        return ids

    def abort(self) -> None:
        self._header[_ABORTED] = 1

    def reset(self) -> None:
        self._header[[_COUNT, _ABORTED]] = 0

    def core_to_share(self) -> int | None:
        core = int(self._headers[(self.rank + 1) % self.size, _FIRST_CORE])
        return None if core < 0 or self._headers[:, _IS_SHARING].any() else core

    def set_sharing(self, is_sharing: bool) -> None:
        self._header[_IS_SHARING] = is_sharing

    def _exchange(self, sender: int, source: Tensor | None, target: Tensor | None, rows: int, width: int) -> None:
        values = ExchangeArguments(self._boxes, sender, matrix(source), matrix(target), width)
        self._kernels.pool.launch(exchange, values, rows, rows_per_item=ALL_ROWS)
