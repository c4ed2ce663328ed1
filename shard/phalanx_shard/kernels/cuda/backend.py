"""The CUDA kernel backend: Triton kernels, and cuBLAS for unquantized GEMMs that need not be batch-invariant."""

import torch
from torch import Tensor
from torch.nn import functional

from phalanx_shard.execution.batch import Batch, Grouping
from phalanx_shard.kernels.cuda import (
    attention,
    grouped_gemm,
    linear,
    logprobs,
    penalties,
    quantized,
    recurrence,
    rowwise,
    sampling,
)
from phalanx_shard.kernels.cuda import cache as paging
from phalanx_shard.kernels.cuda.attention_tiles import Chip
from phalanx_shard.kernels.interface import (
    Activation,
    AttentionSpec,
    DeltaSpec,
    ExpertRouting,
    HeadNorms,
    Kernels,
    KVCache,
    Logprobs,
    NormSpec,
    PackedWeight,
    PenalizedRows,
)
from phalanx_shard.quantization.matrix import QuantizedMatrix


class CudaKernels(Kernels):
    """Launches depend only on shapes and specs, and nothing passes to or from the host, so a CUDA graph can hold them.

    `device` must be the current CUDA device.

    A kernel is compiled when it is first launched. These steps, with logits, compile all that a model will need:

    - one sequence of 17 to 256 rows, at any position and with any block table (both sizes of attention tile);
    - one row;
    - with quantized weights or batch invariance, one step for each tile in `linear.TILES`. The output head's rows are
      those of the logits;
    - with experts or adapters, the same sizes, counted in rows per group;
    - `sample` and `logprobs` once each, with any vocabulary size, rows and settings.
    """

    name = "tuned"

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.batch_invariant = batch_invariant
        self.chip = Chip.of(device)
        self.attention = attention.TritonAttention(device, dtype)

    def pack(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> PackedWeight:
        def moved(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

        return PackedWeight(
            moved(weight, self.dtype if scales is None else torch.int8),
            None if bias is None else moved(bias, self.dtype),
            weight.shape[0],
            weight.shape[1],
            None if scales is None else moved(scales, torch.float32),
        )

    def pack_quantized(self, matrix: QuantizedMatrix, bias: Tensor | None) -> PackedWeight:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return quantized.pack(matrix, bias, self.device, self.chip.capability >= 89 and self.dtype != torch.float32)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        is_dense = weight.scales is None and weight.layout is None
        if is_dense and not self.batch_invariant:  # cuBLAS chooses its order of sums by the rows
            return functional.linear(x, weight.data, weight.bias)
        return linear.linear(x, weight, self.batch_invariant, self.chip.multiprocessors)

    def choose_experts(self, logits: Tensor, routing: ExpertRouting) -> tuple[Tensor, Tensor]:
        return grouped_gemm.choose_experts(logits, routing)

    def group_rows(self, group_of_row: Tensor, num_groups: int) -> Grouping:
        return grouped_gemm.group_rows(group_of_row, num_groups)

    def grouped_linear(self, x: Tensor, weight: PackedWeight, grouping: Grouping, onto: Tensor | None = None) -> Tensor:
        return grouped_gemm.grouped_linear(x, weight, grouping, onto, self.batch_invariant)

    def mix(self, x: Tensor, shares: Tensor) -> Tensor:
        return grouped_gemm.mix(x, shares)

    def embed(self, ids: Tensor, table: PackedWeight, first_id: int) -> Tensor:
        y = torch.empty(len(ids), table.in_features, dtype=self.dtype, device=self.device)
        rowwise.embed(ids, table, first_id, y)
        return y

    def add_and_norm(self, x: Tensor, residual: Tensor | None, norm: NormSpec) -> tuple[Tensor, Tensor]:
        return rowwise.add_and_norm(x, residual, norm)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return rowwise.activate(x, activation, gated)

    def new_cache(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> KVCache:
        self.attention.prepare(spec)
        return paging.allocate(spec, num_blocks, dtype, self.device)

    def norm_heads(self, qkv: Tensor, norms: HeadNorms, spec: AttentionSpec) -> None:
        rowwise.norm_heads(qkv, norms, spec)

    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor | None, cache: KVCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        return paging.rotate_and_cache(qkv, rotary, cache, spec, batch)

    def plan_attention(self, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Batch:
        return self.attention.planned(cache, spec, batch)

    def attend(self, queries: Tensor, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Tensor:
        return self.attention.attend(queries, cache, spec, batch)

    def convolve(self, x: Tensor, filters: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return recurrence.convolve(x, filters, states, batch)

    def delta_rule(self, qkv: Tensor, gates: Tensor, spec: DeltaSpec, states: Tensor, batch: Batch) -> Tensor:
        return recurrence.delta_rule(qkv, gates, spec, states, batch)

    def penalize(self, logits: Tensor, counts: Tensor, rows: PenalizedRows) -> None:
        penalties.penalize(logits, counts, rows)

    def sample(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, settings)

    def logprobs(self, logits: Tensor, token_ids: Tensor, top_n: int) -> Logprobs:
        return logprobs.logprobs(logits, token_ids, top_n)
