"""The reference kernels, in plain torch for any device. The tuned ones are tested against these."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.internal.cache_groups import Group
from phalanx.internal.protocol import TOKENS_PER_BLOCK, blocks_for
from phalanx_shard.execution.batch import Batch, Grouping
from phalanx_shard.kernels import reference_recurrence
from phalanx_shard.kernels.interface import (
    LEAST_SHARE,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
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
from phalanx_shard.quantization.bit_planes import from_planes, to_planes
from phalanx_shard.quantization.matrix import QuantizedMatrix

# Bounds the [heads, queries, keys] mask or scores that one attention call may build.
_QUERIES_PER_CALL = 512


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> PackedWeight:
        dtype = self.dtype if scales is None else torch.int8
        data = weight.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return PackedWeight(
            data, bias, weight.shape[0], weight.shape[1], None if scales is None else scales.to(self.device)
        )

    def pack_quantized(self, matrix: QuantizedMatrix, bias: Tensor | None) -> PackedWeight:
        """It keeps the codes in bit planes, so a model that fitted still does after a fallback, and dequantizes them
        for each use."""
        planes = torch.cat(to_planes(matrix.codes, matrix.layout.bits), dim=1)
        moved = replace(matrix, codes=planes).map_rows(lambda part: part.to(self.device, copy=True))
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        shape = len(matrix), matrix.in_features
        return PackedWeight(moved.codes, bias, *shape, None, matrix.layout, matrix.input_columns, moved)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return functional.linear(x, self._rows(weight, slice(None)), weight.bias)

    def choose_experts(self, logits: Tensor, routing: ExpertRouting) -> tuple[Tensor, Tensor]:
        scores, ranks = logits.float().softmax(dim=1), logits
        if routing.sigmoid_bias is not None:
            scores = logits.float().sigmoid()
            by_group = torch.unflatten(scores + routing.sigmoid_bias, 1, (routing.num_groups, -1))
            merits = by_group.sort(dim=2, descending=True).values[:, :, :2].sum(dim=2)
            places = merits.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            ranks = by_group.masked_fill(places[:, :, None] >= routing.kept_groups, -math.inf).flatten(1)
        experts = ranks.argsort(dim=1, descending=True, stable=True)[:, : routing.per_row]
        shares = scores.gather(1, experts)
        if routing.normalize:
            shares = shares / (shares.sum(dim=1, keepdim=True) + LEAST_SHARE)
        return experts.flatten().int(), shares if routing.scales is None else shares * routing.scales[experts]

    def group_rows(self, group_of_row: Tensor, num_groups: int) -> Grouping:
        groups, order = group_of_row.masked_fill(group_of_row < 0, num_groups).sort(stable=True)
        starts = torch.searchsorted(groups, torch.arange(num_groups + 1, dtype=torch.int32, device=self.device))
        return Grouping(group_of_row, order.int(), starts.int())

    def grouped_linear(self, x: Tensor, weight: PackedWeight, grouping: Grouping, onto: Tensor | None = None) -> Tensor:
        """Reads the groups' sizes on the host. Plain torch could avoid that only by running every row in each group."""
        outputs, repeats = weight.out_features // grouping.num_groups, len(grouping.order) // len(x)
        y = x.new_zeros(len(grouping.order), outputs) if onto is None else onto
        for group, (start, end) in enumerate(pairwise(grouping.starts.tolist())):
            if start < end:
                rows = grouping.order[start:end]
                own = slice(group * outputs, (group + 1) * outputs)
                bias = None if weight.bias is None else weight.bias[own]
                y[rows] += functional.linear(x[rows // repeats], self._rows(weight, own, group), bias)
        return y

    def mix(self, x: Tensor, shares: Tensor) -> Tensor:
        return (torch.unflatten(x, 0, shares.shape) * shares[:, :, None]).sum(dim=1).to(x.dtype)

    def embed(self, ids: Tensor, table: PackedWeight, first_id: int) -> Tensor:
        rows = ids - first_id
        inside = rows.clamp(0, table.out_features - 1)
        return self._rows(table, inside).masked_fill((inside != rows)[:, None], 0)

    def _rows(self, weight: PackedWeight, rows: Tensor | slice, group: int = 0) -> Tensor:
        if weight.layout is None:
            values = weight.data[rows]
        else:
            matrix: QuantizedMatrix = weight.extras.map_rows(lambda part: part[rows])
            matrix = replace(matrix, codes=from_planes(matrix.codes, weight.layout.bits))
            if (columns := matrix.input_columns) is not None:
                matrix = replace(matrix, input_columns=columns[group % len(columns), None])
            values = matrix.dequantize()
        return (values if weight.scales is None else values * weight.scales[rows, None]).to(self.dtype)

    def add_and_norm(self, x: Tensor, residual: Tensor | None, norm: NormSpec) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        if norm.subtract_mean:
            return functional.layer_norm(total, norm.weight.shape, norm.weight, norm.bias, norm.eps), total
        normed = functional.rms_norm(total.float(), list(norm.weight.shape), eps=norm.eps) * norm.weight
        return (normed if norm.bias is None else normed + norm.bias).to(x.dtype), total

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if gated:
            gate, up = x.chunk(2, dim=1)
            if activation is Activation.CLAMPED_SWIGLU:
                up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
            return self.activate(gate, activation, gated=False) * up
        if activation is Activation.SILU:
            return functional.silu(x)
        if activation is Activation.TANH:
            return x.tanh()
        if activation is Activation.CLAMPED_SWIGLU:
            x = x.clamp(max=SWIGLU_LIMIT)
            return x * (SWIGLU_ALPHA * x).sigmoid()
        if activation is Activation.SIGMOID:
            return x.sigmoid()
        if activation is Activation.RELU:
            return functional.relu(x)
        return functional.gelu(x, approximate="tanh" if activation is Activation.GELU_TANH else "none")

    def new_cache(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> KVCache:
        width = spec.head_size + (torch.float32.itemsize if dtype == torch.int8 else 0)
        shape = (num_blocks, TOKENS_PER_BLOCK, spec.num_cached_heads)
        return KVCache(*(self.allocate((*shape, each), dtype) for each in (width, 0 if spec.latent_size else width)))

    def norm_heads(self, qkv: Tensor, norms: HeadNorms, spec: AttentionSpec) -> None:
        for part, weight in zip(qkv.split_with_sizes(spec.qkv_widths, dim=1), norms.weights, strict=False):
            heads = part.view(len(part), part.shape[1] // spec.head_size, spec.head_size)
            heads.copy_(functional.rms_norm(heads.float(), [spec.head_size], weight, norms.eps))

    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor | None, cache: KVCache, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        first_value = sum(spec.qkv_widths[:2])
        rotated = torch.unflatten(qkv[:, :first_value], 1, (-1, spec.head_size))
        if rotary is not None:
            cos, sin = rotary[batch.rotary_rows, None].chunk(2, dim=2)
            half = cos.shape[2]
            low, high, rest = rotated[..., :half], rotated[..., half : 2 * half], rotated[..., 2 * half :]
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2).to(qkv.dtype)
        blocks = batch.block_table[batch.sequence_of_row, batch.positions // TOKENS_PER_BLOCK]
        offsets = batch.positions % TOKENS_PER_BLOCK
        if not spec.reads_only:
            cache.keys[blocks, offsets] = _to_cached(rotated[:, spec.num_query_heads :], cache.keys.dtype)
        if not spec.reads_only and not spec.latent_size:
            values = torch.unflatten(qkv[:, first_value:], 1, (-1, spec.head_size))
            cache.values[blocks, offsets] = _to_cached(values, cache.values.dtype)
        return rotated[:, : spec.num_query_heads].flatten(1)

    def attend(self, queries: Tensor, cache: KVCache, spec: AttentionSpec, batch: Batch) -> Tensor:
        by_head = torch.unflatten(queries, 1, (-1, spec.head_size)).transpose(0, 1)  # [heads, rows, head_size]
        kv_heads = torch.tensor(spec.kv_head_of_query, device=self.device) % spec.num_cached_heads
        outputs, row = [], 0
        for blocks, (first_position, length) in zip(batch.block_table, batch.spans, strict=True):
            last_seen = batch.positions if batch.last_seen is None else batch.last_seen
            num_keys = length if batch.last_seen is None else int(last_seen[row + length - first_position - 1]) + 1
            dropped = Group(spec.window).first_needed(first_position // TOKENS_PER_BLOCK, TOKENS_PER_BLOCK)
            held, start = blocks[dropped : blocks_for(num_keys)], dropped * TOKENS_PER_BLOCK
            keys, values = (
                _from_cached(part[held].flatten(0, 1)[: num_keys - start, kv_heads], self.dtype).transpose(0, 1)
                for part in (cache.keys, cache.keys if spec.latent_size else cache.values)
            )
            values = values[..., -spec.value_size :]
            for first in range(first_position, length, _QUERIES_PER_CALL):
                end = min(first + _QUERIES_PER_CALL, length)
                own, seen = slice(row, row + end - first), slice((end if batch.last_seen is None else num_keys) - start)
                places = (batch.positions[own] - start, last_seen[own] - start)
                outputs.append(_attend(by_head[:, own], keys[:, seen], values[:, seen], spec, *places))
                row = own.stop
        return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1)

    def convolve(self, x: Tensor, filters: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return reference_recurrence.convolve(x, filters, states, batch)

    def delta_rule(self, qkv: Tensor, gates: Tensor, spec: DeltaSpec, states: Tensor, batch: Batch) -> Tensor:
        return reference_recurrence.delta_rule(qkv, gates, spec, states, batch)

    def penalize(self, logits: Tensor, counts: Tensor, rows: PenalizedRows) -> None:
        places, slots, guesses, lengths = rows.places.long().T
        repetition, frequency, presence = rows.strengths.double().T[:, :, None]
        in_prompt, in_answer, biases = counts[slots, :, : logits.shape[1]].unbind(1)
        for back in range(int(guesses.max())):
            guessed = rows.inputs[(places - back).clamp(min=0), None].long()
            in_answer.scatter_add_(1, guessed, (back < guesses[:, None]).int())
        in_all = in_prompt + in_answer
        frequencies = torch.where(lengths[:, None] > 0, in_all.double() / lengths[:, None], in_answer)
        shifts = biases.view(torch.float32) - frequency * frequencies - presence * (in_answer > 0)
        factors, before = torch.where(in_all > 0, repetition, 1).float(), logits[places]
        logits[places] = torch.where(before > 0, before / factors, before * factors) + shifts.float()

    def sample(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        temperature, top_k, top_p, min_p, typical_p, uniform = settings.T[:, :, None]
        greedy = temperature == 0
        best = logits.argmax(dim=1, keepdim=True)
        if greedy.all():
            return best[:, 0].int(), logits
        scores = (logits - logits.gather(1, best)) / temperature.masked_fill(greedy, 1)
        if (top_k > 0).any():
            scores = _keep_mass(scores, scores, torch.ones_like(scores), top_k, off=top_k == 0)
        if (top_p < 1).any():
            scores = _keep_mass(scores, scores, scores.softmax(dim=1), top_p, off=top_p == 1)
        scores = scores.masked_fill(scores.exp() < min_p, -math.inf)
        if (typical_p < 1).any():
            logprobs = scores.log_softmax(dim=1)
            entropy = -(logprobs * logprobs.exp()).nansum(dim=1, keepdim=True)
            scores = _keep_mass(scores, -(logprobs + entropy).abs(), logprobs.exp(), typical_p, off=typical_p == 1)
        cumulative = scores.exp().double().cumsum(dim=1)
        drawn = (cumulative <= uniform * cumulative[:, -1:]).sum(dim=1, keepdim=True).clamp(max=logits.shape[1] - 1)
        return torch.where(greedy, best, drawn)[:, 0].int(), torch.where(greedy, logits, scores)

    def logprobs(self, logits: Tensor, token_ids: Tensor, top_n: int) -> Logprobs:
        logprobs = logits.log_softmax(dim=1)
        top, top_ids = logprobs.topk(top_n, dim=1)
        return Logprobs(logprobs.gather(1, token_ids[:, None].long())[:, 0], top_ids.int(), top)


def _to_cached(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """In int8, the bytes of a head's scale follow its codes."""
    if dtype == torch.int8:
        scales = heads.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
        return torch.cat([(heads / scales).round().to(dtype), scales.view(dtype)], dim=-1)
    if dtype == torch.float16 and heads.dtype != dtype:
        heads = heads.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return heads.to(dtype)


def _from_cached(heads: Tensor, dtype: torch.dtype) -> Tensor:
    if heads.dtype == torch.int8:
        size = heads.shape[-1] - torch.float32.itemsize
        heads = heads[..., :size] * heads[..., size:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return heads.to(dtype)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, places: Tensor, last_seen: Tensor
) -> Tensor:
    """The first three are [heads, tokens, head_size]. The others give each query's own key, and its last."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    distance = places[:, None] - positions
    visible = (positions <= last_seen[:, None]) & (distance < (spec.window or math.inf))
    if not spec.soft_cap and spec.alibi_slopes is None and spec.sinks is None and spec.distance_bias is None:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=spec.scale
        )[0]
    scores = (queries @ keys.mT).float() * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    if spec.alibi_slopes is not None:
        scores = scores - spec.alibi_slopes[:, None, None] * distance
    if spec.distance_bias is not None:
        reach = spec.distance_bias.shape[1] // 2
        scores = scores + spec.distance_bias[:, reach - distance.clamp(-reach, reach)]
    scores = scores.masked_fill(~visible, -math.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=2)
    return scores.softmax(dim=2)[..., : keys.shape[1]].to(values.dtype) @ values


def _keep_mass(scores: Tensor, keys: Tensor, masses: Tensor, target: Tensor, off: Tensor) -> Tensor:
    """Keep the tokens with the largest keys, until their masses add up to the target."""
    ordered, order = keys.sort(dim=1, descending=True)
    last = (masses.gather(1, order).double().cumsum(dim=1) < target).sum(dim=1, keepdim=True)
    edge = ordered.gather(1, last.clamp(max=keys.shape[1] - 1))
    return scores.masked_fill((keys < edge) & ~off, -math.inf)
