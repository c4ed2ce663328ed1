"""Gated DeltaNet, a linear attention whose cache is one recurrent state per sequence. Tensor parallel by key head."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.kernels.interface import DeltaSpec, RecurrentCache
from phalanx_shard.layers.linear import ColumnParallelLinear, Linear, Projection, RowParallelLinear
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.weight_loader import WeightLoader


class DeltaShape:
    """The whole model's heads. Each key head has the same number of value heads."""

    def __init__(self, config: ModelConfig) -> None:
        self.key_heads, self.value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        self.key_size, self.value_size = config.count("linear_key_head_dim"), config.count("linear_value_head_dim")
        self.taps, self.group = config.count("linear_conv_kernel_dim"), self.value_heads // self.key_heads
        # What belongs to one key head: of the queries, keys and values, and of the gates for output, write and decay.
        self.qkv_widths = (self.key_size, self.key_size, self.group * self.value_size)
        self.gate_widths = (self.group * self.value_size, self.group, self.group)


class GatedDeltaNet:
    cache: RecurrentCache
    cache_group = 0

    def __init__(
        self, loader: WeightLoader, name: str, shape: DeltaShape, inputs: Sequence[Sequence[Projection]]
    ) -> None:
        """`inputs` has the six projections that `DeltaShape` lists, each as one part for every key head."""
        self._kernels, own = loader.kernels, loader.group.share(shape.key_heads)
        self.input = ColumnParallelLinear(loader, *(parts[head] for parts in inputs for head in own))
        values = range(own.start * shape.group, own.stop * shape.group)
        output = Projection(f"{name}.out_proj", loader.config.hidden_size, shape.value_heads * shape.value_size)
        self.output = RowParallelLinear(
            loader, output, range(values.start * shape.value_size, values.stop * shape.value_size)
        )

        widths = [shape.key_heads * width for width in shape.qkv_widths]
        filters = loader.checkpoint.read(f"{name}.conv1d.weight", (sum(widths), 1, shape.taps))[:, 0].split_with_sizes(
            widths
        )
        by_head = [torch.unflatten(part, 0, (shape.key_heads, -1))[own.start : own.stop] for part in filters]
        self.filters = (
            torch.cat([part.flatten(0, 1) for part in by_head]).T.to(loader.kernels.device, torch.float32).contiguous()
        )
        log_rates, biases = (loader.vector(f"{name}.{each}", shape.value_heads) for each in ("A_log", "dt_bias"))
        self.spec = DeltaSpec(
            len(own),
            shape.key_size,
            shape.value_size,
            torch.stack([-log_rates.exp(), biases])[:, values.start : values.stop].contiguous(),
            loader.vector(f"{name}.norm.weight", shape.value_size),
            loader.config.number("rms_norm_eps"),
        )
        self._shapes = (shape.taps - 1, self.filters.shape[1]), (len(values), shape.key_size, shape.value_size)

    @property
    def linears(self) -> list[Linear]:
        return [self.input, self.output]

    @property
    def state_bytes(self) -> int:
        return sum(map(math.prod, self._shapes)) * torch.float32.itemsize

    def allocate_cache(self, num_states: int) -> None:
        parts = (self._kernels.allocate((num_states, *shape), torch.float32) for shape in self._shapes)
        self.cache = RecurrentCache(*parts)

    def attend(self, projected: Tensor, batch: Batch) -> Tensor:
        batch, channels = batch.of_group(self.cache_group), self.filters.shape[1]
        qkv = self._kernels.convolve(projected[:, :channels], self.filters, self.cache.inputs, batch)
        return self._kernels.delta_rule(qkv, projected[:, channels:], self.spec, self.cache.memories, batch)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attend(self.input(x, batch), batch), batch)
