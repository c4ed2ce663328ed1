"""CUDA graphs of the forward pass, for decode steps and for mixed ones. A step is padded to the next graph's shape."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from phalanx_shard.execution.device_state import BatchShape, DeviceState
from phalanx_shard.execution.sequence import StepWork
from phalanx_shard.execution.transfers import upload_into
from phalanx_shard.kernels.interface import Forward

# Calls the functions in order. Then, for each, returns one that repeats its launches and gives the same tensor.
Capture = Callable[[Sequence[Callable[[], Tensor]]], list[Callable[[], Tensor]]]

# In a decode graph each row reads its sequence's keys anew, which a longer chunk does better in tiles.
_LONGEST_DECODE_CHUNK_TOKENS = 16
_LARGEST_DEFAULT_DECODE_SIZE = 512
_ROWS = attrgetter("rows")


def default_sizes(max_rows: int) -> list[int]:
    """Of decode graphs."""
    largest = min(max_rows, _LARGEST_DEFAULT_DECODE_SIZE)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]


def mixed_sizes(max_rows: int) -> list[int]:
    """Padding adds at most an eighth to a step of 256 rows or more, and never over 256 rows."""
    sizes, size = [], 32
    while size < max_rows:
        sizes.append(size)
        size += min(max(1 << size.bit_length() - 4, 32), 256)
    return [*sizes, max_rows] if max_rows > _LONGEST_DECODE_CHUNK_TOKENS else []


class StepGraphs:
    """They hold the addresses of the KV cache and of the device's state, so a new cache needs new graphs."""

    def __init__(
        self,
        forward: Forward,
        state: DeviceState,
        decode_sizes: Iterable[int],
        mixed_sizes: Iterable[int],
        max_sequences: int,
        capture: Capture,
    ) -> None:
        self.sizes = sorted(decode_sizes)
        self._decode = [BatchShape(size, size, max_query_tokens=1) for size in self.sizes]
        # The last sequence is that of the padding rows.
        self._mixed = [BatchShape(size, min(size, max_sequences) + 1, size) for size in sorted(mixed_sizes)]
        # The largest comes first, so that the others fit in the memory that it has used.
        shapes = sorted(self._decode + self._mixed, key=_ROWS, reverse=True)
        # At every shape, zeros are a batch that is all padding.
        inputs = torch.zeros(max(shape.packed_size for shape in shapes), dtype=torch.int32, device=state.device)
        self._inputs = {shape: inputs[: shape.packed_size] for shape in shapes}
        state.is_fixed = True
        # A result for each graph would take gigabytes in all. The first run, which is not captured, makes this one.
        results: list[Tensor] = []
        runs = [partial(_run, forward, state, self._inputs[shape], shape, results) for shape in shapes]
        self._replays = dict(zip(shapes, capture(runs), strict=True))

    def shape_for(self, step: BatchShape) -> BatchShape | None:
        """None if no graph has room for the step."""
        if step.max_query_tokens <= _LONGEST_DECODE_CHUNK_TOKENS and step.rows <= self.sizes[-1]:
            return self._decode[bisect_left(self.sizes, step.rows)]
        index = bisect_left(self._mixed, step.rows, key=_ROWS)
        fits = index < len(self._mixed) and step.sequences < self._mixed[index].sequences
        return self._mixed[index] if fits else None

    def replay(self, work: StepWork, shape: BatchShape) -> Tensor:
        """The result is valid for whatever is queued before the next replay of any shape."""
        upload_into(self._inputs[shape], shape.pack(work))
        return self._replays[shape]()[: len(work.token_ids)]


def _run(forward: Forward, state: DeviceState, inputs: Tensor, shape: BatchShape, results: list[Tensor]) -> Tensor:
    hidden = forward(state.batch(inputs, shape))
    if not results:
        results.append(torch.empty_like(hidden))
    return results[0][: shape.rows].copy_(hidden)
