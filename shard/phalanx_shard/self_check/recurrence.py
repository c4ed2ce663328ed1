"""Checks the tuned kernels of a recurrent layer against the reference ones."""

from itertools import count

import torch

from phalanx.internal.protocol import NULL_BLOCK
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.layers.linear_attention import GatedDeltaNet
from phalanx_shard.loader.dummy_weights import noise
from phalanx_shard.self_check.fallback import compare

_NUM_STATES = 5
# Two prompts, of which one leaves a snapshot; a decode beside a sequence that starts from that snapshot; two decodes.
_STEPS = [
    [Chunk([0] * 34, 0, [1, 2]), Chunk([0] * 2, 0, [3])],
    [Chunk([0], 2, [3]), Chunk([0] * 5, 32, [1, 4])],
    [Chunk([0], 37, [NULL_BLOCK, 4]), Chunk([0], 34, [1, 2])],
]


def check_recurrence(tuned: Kernels, reference: Kernels, like: GatedDeltaNet, tolerance: float) -> None:
    """Raises MismatchError."""
    both, spec, (taps, channels), seeds = (tuned, reference), like.spec, like.filters.shape, count()
    shapes = (taps - 1, channels), (spec.num_value_heads, spec.key_size, spec.value_size)
    inputs, memories = (
        [torch.full((_NUM_STATES, *each), torch.nan, device=tuned.device) for _ in both] for each in shapes
    )
    for chunks in _STEPS:
        batch = Batch.of(chunks, tuned.device)
        x = noise(len(batch.positions), like.input.out_features, dtype=tuned.dtype, seed=next(seeds)).to(tuned.device)
        ours, theirs = (
            kernels.convolve(x[:, :channels], like.filters, states, batch)
            for kernels, states in zip(both, inputs, strict=True)
        )
        compare("convolve", ours, theirs, tolerance)
        ours, theirs = (
            kernels.delta_rule(x[:, :channels], x[:, channels:], spec, states, batch)
            for kernels, states in zip(both, memories, strict=True)
        )
        compare("delta_rule", ours, theirs, tolerance)
