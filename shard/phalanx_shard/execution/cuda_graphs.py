"""CUDA graphs for decode steps, which are padded to one of a few batch sizes and run on static buffers.

Every row is presented as a sequence of its own. All rows' keys are cached before any row attends, so a draft's tokens
can be rows too, each with a copy of their sequence's block table.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from phalanx.internal.protocol import NULL_BLOCK
from phalanx_shard.execution.batch import NO_ADAPTER, Batch, Chunk
from phalanx_shard.kernels.interface import Forward

# For each function, returns one that repeats its launches and puts its result in the same place.
Capture = Callable[[Sequence[Callable[[], Tensor]]], list[Callable[[], Tensor]]]

# Each row reads its sequence's keys anew, which a longer chunk does better in tiles.
_LONGEST_CHUNK_TOKENS = 16
# Past this, a step takes the GPU longer than launching it takes Python.
_LARGEST_DEFAULT_SIZE = 512


def default_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, _LARGEST_DEFAULT_SIZE)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]


class FixedInputs:
    """The token ids, the positions, the adapters and the block table lie in one buffer, so that one copy fills them."""

    def __init__(self, max_rows: int, max_blocks: int, device: torch.device) -> None:
        self._max_blocks = max_blocks
        self._room = -(-max_rows // 4) * 4  # Triton compiles anew for a pointer that is not a multiple of 16 bytes
        length = self._room * (3 + max_blocks)
        self._host = torch.zeros(length, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.zeros(length, dtype=torch.int32, device=device)
        self._host_parts = [part.numpy() for part in self._parts(self._host)]
        self._counting = torch.arange(max_rows + 1, dtype=torch.int32, device=device)

    def batch(self, size: int) -> Batch:
        token_ids, positions, adapters, table = (part[:size] for part in self._parts(self._device))
        return Batch(token_ids, positions, self._counting[:size], self._counting[: size + 1], table, 1, (), adapters)

    def fill(self, chunks: Sequence[Chunk], size: int) -> None:
        """The copy is only queued. Each step ends by waiting for the device, so it is done before the next fill."""
        token_ids, positions, adapters, table = self._host_parts
        row = 0
        for tokens, first_position, blocks, adapter in chunks:
            for position, token_id in enumerate(tokens, first_position):
                token_ids[row], positions[row], table[row, : len(blocks)] = token_id, position, blocks
                adapters[row] = adapter
                row += 1
        token_ids[row:size], positions[row:size], table[row:size, 0] = 0, 0, NULL_BLOCK
        adapters[row:size] = NO_ADAPTER
        used = 3 * self._room + size * self._max_blocks
        self._device[:used].copy_(self._host[:used], non_blocking=True)

    def _parts(self, buffer: Tensor) -> list[Tensor]:
        room = self._room
        return [*buffer[: 3 * room].view(3, room), buffer[3 * room :].view(room, self._max_blocks)]


class DecodeGraphs:
    """They hold the cache's addresses, so a new cache needs new graphs."""

    def __init__(
        self, forward: Forward, sizes: Iterable[int], max_blocks: int, device: torch.device, capture: Capture
    ) -> None:
        self.sizes = sorted(sizes)
        self._inputs = FixedInputs(self.sizes[-1], max_blocks, device)
        self._inputs.fill((), self.sizes[-1])
        # The largest comes first, so that the others fit in the memory that it has used.
        replays = capture([partial(forward, self._inputs.batch(size)) for size in reversed(self.sizes)])
        self._replays = dict(zip(reversed(self.sizes), replays, strict=True))

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        lengths = [len(chunk.token_ids) for chunk in chunks]
        return sum(lengths) <= self.sizes[-1] and max(lengths) <= _LONGEST_CHUNK_TOKENS

    def replay(self, chunks: Sequence[Chunk]) -> Tensor:
        """The result is valid until the next replay of any size."""
        rows = sum([len(chunk.token_ids) for chunk in chunks])
        size = self.sizes[bisect_left(self.sizes, rows)]
        self._inputs.fill(chunks, size)
        return self._replays[size]()[:rows]
