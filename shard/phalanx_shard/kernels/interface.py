"""The kernel interface: the operations that layers are built from, which every backend implements.

Activations are [rows, width] with unit stride along the width. A forward pass may only pass them from one
kernel to the next, or take column slices of them: anything else would not be part of a recording.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx_shard.execution.batch import Batch, Grouping
from phalanx_shard.quantization.layout import Layout
from phalanx_shard.quantization.matrix import QuantizedMatrix

Forward = Callable[[Batch], Tensor]


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    TANH = 4


@dataclass(frozen=True)
class PackedWeight:
    """A weight matrix in whatever layout the kernels that packed it read fastest."""

    data: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    scales: Tensor | None = None  # what to multiply each output by; int8 data always has them
    layout: Layout | None = None  # if it was a QuantizedMatrix
    input_columns: Tensor | None = None  # that matrix's, on the device
    extras: Any = None  # whatever else these kernels keep of it

    @property
    def depth(self) -> int:
        return self.in_features if self.input_columns is None else self.input_columns.shape[1]

    @property
    def nbytes(self) -> int:
        """As the tuned kernels hold it."""
        return self.data.nbytes if self.layout is None else self.out_features * self.layout.row_bytes(self.depth)


@dataclass(frozen=True)
class NormSpec:
    weight: Tensor
    bias: Tensor | None
    eps: float
    subtract_mean: bool  # LayerNorm if so, otherwise RMSNorm


class HeadNorms(NamedTuple):
    weights: Tensor  # [2, head_size] in float32: for the queries, and for the keys
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    """One rank's heads. The columns of `qkv` are its query heads, then its key heads, then its value heads."""

    head_size: int
    kv_head_of_query: tuple[int, ...]  # starts at 0 and never falls; the groups need not be equal
    scale: float  # positive
    window: int = 0  # how many keys a query sees, its own included; 0 is all
    soft_cap: float = 0.0
    alibi_slopes: Tensor | None = None  # [query heads], float32

    @property
    def num_query_heads(self) -> int:
        return len(self.kv_head_of_query)

    @property
    def num_kv_heads(self) -> int:
        return self.kv_head_of_query[-1] + 1

    @cached_property
    def group_starts(self) -> tuple[int, ...]:
        """Where each KV head's query heads start, and then where the last one's end."""
        return tuple(bisect_left(self.kv_head_of_query, head) for head in range(self.num_kv_heads + 1))

    @cached_property
    def largest_group(self) -> int:
        return max(end - start for start, end in pairwise(self.group_starts))


class KVCache(NamedTuple):
    """One layer's blocks, which are the first axis. The other axes are the kernels' own choice."""

    keys: Tensor
    values: Tensor


class Draw(NamedTuple):
    """The columns of the settings that `Kernels.sample` takes."""

    temperature: float  # 0 is greedy
    top_k: float  # 0 is off
    top_p: float
    min_p: float
    typical_p: float
    uniform: float  # in [0, 1): where to cut the cumulative distribution, in vocabulary order


class PenalizedRows(NamedTuple):
    """Which rows of logits to penalize, and how. All are contiguous."""

    # int32 [n, 4]: the row; its slot in the counts; how many draft tokens precede it, which are not counted there;
    # and the sequence's length if its frequency penalty is relative to that, or else 0.
    places: Tensor
    strengths: Tensor  # float32 [n, 3]: the repetition, frequency and presence penalties
    inputs: Tensor  # int32 [rows of logits]: the token that each row follows, so a row's drafts end at its own


class Logprobs(NamedTuple):
    chosen: Tensor  # [rows]; not finite if the row has a NaN
    top_ids: Tensor  # [rows, n], likeliest first
    top: Tensor  # [rows, n]


class Kernels(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations
    batch_invariant = False  # whether a row's bits are the same whatever rows come with it

    def compile(self, forward: Forward) -> Forward:
        """Return a faster equivalent of `forward`. Its result is valid until its next call."""
        return forward

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> PackedWeight:
        """Take over a [out_features, in_features] weight from the host. An int8 one comes with its scales."""

    @abstractmethod
    def pack_quantized(self, matrix: QuantizedMatrix, bias: Tensor | None) -> PackedWeight:
        """The result serves `linear`, `grouped_linear` and `embed`. A product may round its rows to 8 bits first."""

    @abstractmethod
    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor: ...

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    @abstractmethod
    def choose_experts(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        """Each row's likeliest experts, as int32 [rows * count], and their probabilities, as float32 [rows, count].

        If normalized, a row's add up to 1. A tie goes to the lower expert, and the experts are valid even if the
        logits have NaNs. May overwrite the logits.
        """

    @abstractmethod
    def group_rows(self, group_of_row: Tensor, num_groups: int) -> Grouping: ...

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: PackedWeight, grouping: Grouping, onto: Tensor | None = None) -> Tensor:
        """Multiply each row by its group's matrix. The weight is those matrices, one under the other, with no bias.

        If the grouping has n times the rows of x, each row of x stands for n in a run. With `onto`, the products are
        added to it in place. A row that is in no group is left as it is there, and is otherwise arbitrary.
        """

    @abstractmethod
    def mix(self, x: Tensor, shares: Tensor) -> Tensor:
        """Add up each run of rows of x, weighted by one row of the shares that `choose_experts` gave."""

    @abstractmethod
    def embed(self, ids: Tensor, table: PackedWeight, first_id: int) -> Tensor:
        """Look up row `id - first_id` of the table. Ids outside it give zeros."""

    @abstractmethod
    def add_and_norm(self, x: Tensor, residual: Tensor | None, norm: NormSpec) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If gated, multiply the activation of x's first half by its second half."""

    @abstractmethod
    def new_cache(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> KVCache:
        """The contents are arbitrary, NaN included: attention reads only what has been written.

        In float16, a larger number is cached as the largest there is. In int8, each head of each token has a float32
        scale, its largest magnitude over 127, which is kept among the same bytes and is NaN if the head has one.
        """

    @abstractmethod
    def norm_heads(self, qkv: Tensor, norms: HeadNorms, spec: AttentionSpec) -> None:
        """Apply RMSNorm to each query head and each key head, in place."""

    @abstractmethod
    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor | None, cache: KVCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and return the queries. May overwrite qkv.

        `rotary` is [positions, rotated dimensions] in float32: the cosines, then the sines.
        """

    def plan_attention(self, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Batch:
        """The batch, or a copy that holds what `attend` would otherwise work out anew for each layer like this one.

        The copy is good for one forward pass: the next may find other numbers in the same tensors.
        """
        return batch

    @abstractmethod
    def attend(self, queries: Tensor, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Tensor:
        """Causal attention over the cache, which already holds this batch's keys and values.

        The results of padding rows are arbitrary.
        """

    @abstractmethod
    def penalize(self, logits: Tensor, counts: Tensor, rows: PenalizedRows) -> None:
        """Apply penalties and logit bias to float32 logits, in place.

        `counts` is int32 [slots, 3, vocabulary or more], contiguous: how often each token is in the prompt, how often
        in the answer, and the bits of its float32 bias.
        """

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a token per row of float32 logits, by that row of `settings` (float32; see Draw).

        Also returns the scores drawn from: the logits over the temperature, up to a constant, and -inf where
        a filter removed the token. A filter keeps all tokens that tie at its edge. The tokens are valid ids
        even if the logits have NaNs.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, token_ids: Tensor, top_n: int) -> Logprobs: ...
