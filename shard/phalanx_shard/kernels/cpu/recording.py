"""The CPU's counterpart of a CUDA graph: a forward pass recorded on static buffers, and replayed with one call."""

import numpy as np
import torch
from torch import Tensor

from phalanx_shard.execution.batch import NO_ADAPTER, Batch
from phalanx_shard.kernels.cpu.program import ThreadPool
from phalanx_shard.kernels.interface import Forward

# Rows, sequences and blocks per sequence. Only the part of a buffer that a step uses is ever touched.
_FIRST_CAPACITY = (512, 64, 256)


class RecordedForward:
    def __init__(self, forward: Forward, pool: ThreadPool) -> None:
        self._forward = forward
        self._pool = pool
        self._record(*_FIRST_CAPACITY)

    def __call__(self, batch: Batch) -> Tensor:
        (rows,), (sequences, blocks) = batch.token_ids.shape, batch.block_table.shape
        needed = (rows, sequences, blocks)
        if any(size > room for size, room in zip(needed, self._capacity, strict=True)):
            self._record(
                *(max(room, 1 << (n - 1).bit_length()) for n, room in zip(needed, self._capacity, strict=True))
            )
        for buffer, source in zip(self._rows, (batch.token_ids, batch.positions, batch.sequence_of_row), strict=True):
            buffer[:rows] = source.numpy()
        self._adapters[:rows] = NO_ADAPTER if batch.adapter_of_row is None else batch.adapter_of_row.numpy()
        self._block_table[:sequences, :blocks] = batch.block_table.numpy()
        for stage in self._stages:
            stage(rows)
        return self._output[:rows]

    def _record(self, rows: int, sequences: int, blocks: int) -> None:
        self._capacity = (rows, sequences, blocks)
        self._rows = [np.zeros(rows, np.int32) for _ in range(3)]
        self._adapters = np.zeros(rows, np.int32)
        self._block_table = np.zeros((sequences, blocks), np.int32)
        token_ids, positions, sequence_of_row, table = map(torch.from_numpy, [*self._rows, self._block_table])
        batch = Batch(
            token_ids, positions, sequence_of_row, torch.empty(0), table, rows, (), torch.from_numpy(self._adapters)
        )
        with self._pool.recording(rows) as stages:
            self._output = self._forward(batch)
        self._stages = stages
