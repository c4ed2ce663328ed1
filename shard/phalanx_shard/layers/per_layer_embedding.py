"""Per-layer embeddings: each token has a small vector for every block, which gates a branch of that block."""

import torch
from torch import Tensor

from phalanx_shard.execution.batch import Batch
from phalanx_shard.layers.embedding import Embedding
from phalanx_shard.layers.linear import ColumnParallelLinear, Linear, Projection
from phalanx_shard.layers.mlp import activation_named
from phalanx_shard.layers.norm import rms_norm
from phalanx_shard.loader.weight_loader import WeightLoader


class PerLayerEmbedding:
    """Every rank has the whole result: [rows, blocks * width]."""

    def __init__(self, loader: WeightLoader, root: str) -> None:
        config, self._kernels, self._blocks = loader.config, loader.kernels, loader.config.stored_layers
        width, num_ids = config.count("hidden_size_per_layer_input"), config.count("vocab_size_per_layer_input")
        self.embedding = Embedding(loader, f"{root}.embed_tokens_per_layer", num_ids, width**0.5, self._blocks * width)
        projection = Projection(f"{root}.per_layer_model_projection", self._blocks * width, config.hidden_size)
        self.projection = ColumnParallelLinear(loader, projection)
        # Dividing a norm's input by the root of the hidden size is the same as multiplying its epsilon by that size.
        eps = config.number("rms_norm_eps") * config.hidden_size
        self._norm = rms_norm(loader, f"{root}.per_layer_projection_norm", eps, width=width)
        self._scale = torch.full((1,), 0.5**0.5, device=loader.kernels.device)

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        normed, _ = self._norm(kernels.split_heads(self.projection(embedded, batch), self._blocks), None)
        return kernels.add(kernels.merge_heads(normed, self._blocks), self.embedding(batch.token_ids), self._scale)


class PerLayerGate:
    """One block's branch. It is narrow, so every rank computes it whole."""

    def __init__(self, loader: WeightLoader, block_name: str, index: int, activation: str) -> None:
        hidden, width = loader.config.hidden_size, loader.config.count("hidden_size_per_layer_input")
        self._kernels, self._activation = loader.kernels, activation_named(activation)
        self._columns = slice(index * width, (index + 1) * width)
        self._gate = ColumnParallelLinear(loader, Projection(f"{block_name}.per_layer_input_gate", width, hidden))
        self._output = ColumnParallelLinear(loader, Projection(f"{block_name}.per_layer_projection", hidden, width))
        self._norm = rms_norm(loader, f"{block_name}.post_per_layer_input_norm", loader.config.number("rms_norm_eps"))

    @property
    def linears(self) -> list[Linear]:
        return [self._gate, self._output]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.per_layer_inputs is not None
        both = self._kernels.join_columns([self._gate(x, batch), batch.per_layer_inputs[:, self._columns]])
        return self._norm(self._output(self._kernels.activate(both, self._activation, gated=True), batch), None)[0]
