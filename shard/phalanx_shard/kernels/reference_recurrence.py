"""The reference kernels of recurrent layers: a causal convolution and the gated delta rule, token by token."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.internal.protocol import NULL_BLOCK, TOKENS_PER_BLOCK
from phalanx_shard.execution.batch import CONTINUES, SAVES, Batch
from phalanx_shard.kernels.interface import L2_NORM_EPS, DeltaSpec


def convolve(x: Tensor, filters: Tensor, states: Tensor, batch: Batch) -> Tensor:
    def step(row: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier, x[row, None].float()])
        return (inputs * filters).sum(dim=0), inputs[1:]

    return functional.silu(_scan(step, states, batch)).to(x.dtype)


def delta_rule(qkv: Tensor, gates: Tensor, spec: DeltaSpec, states: Tensor, batch: Batch) -> Tensor:
    heads, key_width = spec.num_value_heads, spec.num_key_heads * spec.key_size

    def unit_heads(part: Tensor) -> Tensor:
        by_head = torch.unflatten(part, 1, (-1, spec.key_size)).repeat_interleave(heads // spec.num_key_heads, dim=1)
        return by_head * (by_head.square().sum(dim=2, keepdim=True) + L2_NORM_EPS).rsqrt()

    queries, keys, values = qkv.float().split_with_sizes([key_width, key_width, heads * spec.value_size], dim=1)
    queries, keys = unit_heads(queries) * spec.key_size**-0.5, unit_heads(keys)
    values = torch.unflatten(values, 1, (heads, -1))
    output_gates, writes, intervals = gates.float().split_with_sizes([heads * spec.value_size, heads, heads], dim=1)
    writes, decays = writes.sigmoid(), (spec.decay[0] * functional.softplus(intervals + spec.decay[1])).exp()

    def step(row: int, memory: Tensor) -> tuple[Tensor, Tensor]:
        memory, key = memory * decays[row, :, None, None], keys[row, :, :, None]
        correction = (values[row] - (memory * key).sum(dim=1)) * writes[row, :, None]
        memory = memory + key * correction[:, None]
        return (memory * queries[row, :, :, None]).sum(dim=1), memory

    normed = functional.rms_norm(_scan(step, states, batch), [spec.value_size], spec.norm_weight, spec.eps)
    return (normed.flatten(1) * functional.silu(output_gates)).to(qkv.dtype)


def _scan(step: Callable[[int, Tensor], tuple[Tensor, Tensor]], states: Tensor, batch: Batch) -> Tensor:
    """`step` takes a row and the state before it, and gives its output and the state after it."""
    tables, outputs = batch.block_table.tolist(), []
    state = zeros = torch.zeros_like(states[0])
    by_row = (batch.positions.tolist(), batch.sequence_of_row.tolist(), batch.state_flags.tolist())
    for row, (position, sequence, flags) in enumerate(zip(*by_row, strict=True)):
        if not flags & CONTINUES:
            state = states[tables[sequence][(position - 1) // TOKENS_PER_BLOCK]] if position else zeros
        output, state = step(row, state)
        outputs.append(output)
        if flags & SAVES and (target := tables[sequence][position // TOKENS_PER_BLOCK]) != NULL_BLOCK:
            states[target] = state
    return torch.stack(outputs)
