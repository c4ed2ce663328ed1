"""A quantized matrix on its way from a checkpoint to the kernels: slicing it for a rank, and fusing several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from phalanx_shard.quantization.layout import BLOCK, Layout

PADDING = -1  # in `input_columns`: an input that is always zero


@dataclass(frozen=True)
class QuantizedMatrix:
    """[outputs, in_features], stored `depth` wide. A format makes one with `of`."""

    layout: Layout
    in_features: int
    codes: Tensor  # uint8 [outputs, depth], one to a byte
    scales: Tensor  # [outputs, depth / group_size], as are the offsets
    offsets: Tensor | None = None
    sub_scales: Tensor | None = None  # int8 [outputs, depth / subgroup_size], as are the sub-offsets
    sub_offsets: Tensor | None = None
    # int32 [1, depth]: the input that each stored column multiplies, or PADDING. Absent if they are the same. This
    # covers GPTQ's act-order, and cuts inside a block. A stack of experts has a row for each of them.
    input_columns: Tensor | None = None

    @staticmethod
    def of(
        layout: Layout,
        codes: Tensor,
        scales: Tensor,
        offsets: Tensor | None = None,
        sub_scales: Tensor | None = None,
        sub_offsets: Tensor | None = None,
        group_of_input: Tensor | None = None,
    ) -> "QuantizedMatrix":
        """Without subgroups, groups may have any size, the last may be short, and `group_of_input` may scatter them."""
        width, dtype = codes.shape[1], getattr(torch, layout.scale_dtype)
        layout = replace(layout, group_size=layout.group_size or width)
        offsets = None if offsets is None else offsets.to(dtype)
        matrix = QuantizedMatrix(layout, width, codes, scales.to(dtype), offsets, sub_scales, sub_offsets)
        in_order = torch.arange(width) // layout.group_size
        groups = in_order if group_of_input is None else group_of_input.long()
        if layout.group_size % BLOCK == 0 and width % layout.group_size == 0 and torch.equal(groups, in_order):
            return matrix
        return matrix._regrouped(torch.arange(width), groups, width)

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def depth(self) -> int:
        return self.codes.shape[1]

    @property
    def columns(self) -> Tensor:
        """`input_columns`, also where they are absent."""
        return torch.arange(self.depth, dtype=torch.int32)[None] if self.input_columns is None else self.input_columns

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """Select, reorder or move the outputs, with a function that treats a tensor's first axis alike at any width."""
        return replace(self, **_by_row([self], lambda tensors: function(tensors[0])))

    def take_inputs(self, span: range) -> "QuantizedMatrix":
        """A cut inside a group gives smaller groups with copies of its scale, and one inside a block is padded."""
        if len(span) == self.in_features:
            return self
        inputs = self.columns[0].long() - span.start
        inputs[(inputs < 0) | (inputs >= len(span))] = PADDING
        if self.input_columns is not None:
            return self._regrouped(inputs, torch.arange(self.depth) // self.layout.group_size, len(span))
        start, stop = span.start // BLOCK * BLOCK, -(-span.stop // BLOCK) * BLOCK
        is_one_group = start // self.layout.group_size == (stop - 1) // self.layout.group_size
        size = stop - start if is_one_group else math.gcd(self.layout.group_size, start, stop)
        groups, subgroup = torch.arange(start, stop, size) // self.layout.group_size, self.layout.subgroup_size
        subgroups = slice(start // subgroup, stop // subgroup) if subgroup else slice(0)
        return replace(
            self._with_groups(size, lambda by_group: by_group[:, groups]),
            in_features=len(span),
            codes=self.codes[:, start:stop],
            sub_scales=None if self.sub_scales is None else self.sub_scales[:, subgroups],
            sub_offsets=None if self.sub_offsets is None else self.sub_offsets[:, subgroups],
            input_columns=None if stop - start == len(span) else inputs[None, start:stop].int(),
        )

    def dequantize(self) -> Tensor:
        """In float32, rounded at most once."""
        layout = self.layout
        if layout.is_fp8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif layout.table:
            values = torch.tensor(layout.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        else:
            values = self.codes.float() - layout.zero
        runs = values.view(len(self), -1, layout.subgroup_size or layout.group_size)
        runs *= self._of_runs(self.scales, self.sub_scales)
        if self.offsets is not None:
            runs += self._of_runs(self.offsets, self.sub_offsets)
        if self.input_columns is None:
            return values
        places = self.input_columns.long().to(values.device) % (self.in_features + 1)  # padding goes past the end
        values = values.view(len(places), -1, self.depth)
        dense = values.new_zeros(*values.shape[:2], self.in_features + 1)
        return dense.scatter_(2, places[:, None].expand_as(values), values).flatten(0, 1)[:, :-1]

    def _of_runs(self, by_group: Tensor, by_subgroup: Tensor | None) -> Tensor:
        wide = by_group.float()[:, :, None]
        return (
            wide
            if by_subgroup is None
            else (wide * by_subgroup.unflatten(1, (wide.shape[1], -1))).flatten(1)[..., None]
        )

    def _regrouped(self, inputs: Tensor, groups: Tensor, in_features: int) -> "QuantizedMatrix":
        """From each stored column's input and group: sorts those in use by group, and pads each to whole blocks."""
        assert self.sub_scales is None
        used = torch.nonzero(inputs != PADDING)[:, 0]
        used = used[groups[used].argsort(stable=True)]
        present, counts = groups[used].unique_consecutive(return_counts=True)
        lengths = -(-counts // BLOCK) * BLOCK
        size, padding = math.gcd(*lengths.tolist()), lengths - counts
        places = torch.arange(len(used)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
        sources, columns = (
            torch.zeros(int(lengths.sum()), dtype=torch.int64),
            torch.full((int(lengths.sum()),), PADDING),
        )
        sources[places], columns[places] = used, inputs[used]
        old_groups = present.repeat_interleave(lengths // size)
        return replace(
            self._with_groups(size, lambda by_group: by_group[:, old_groups]),
            in_features=in_features,
            codes=self.codes.index_select(1, sources.to(self.codes.device)),
            input_columns=None if torch.equal(columns, torch.arange(in_features)) else columns[None].int(),
        )

    def _resized(self, group_size: int, depth: int) -> "QuantizedMatrix":
        """With groups that divide the present ones, and padding at the end."""
        if (group_size, depth) == (self.layout.group_size, self.depth):
            return self
        assert self.sub_scales is None
        copies, more = self.layout.group_size // group_size, depth - self.depth
        return replace(
            self._with_groups(group_size, lambda each: pad(each.repeat_interleave(copies, 1), (0, more // group_size))),
            codes=pad(self.codes, (0, more)),
            input_columns=pad(self.columns, (0, more), value=PADDING),
        )

    def _with_groups(self, size: int, function: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        offsets = None if self.offsets is None else function(self.offsets)
        return replace(
            self, layout=replace(self.layout, group_size=size), scales=function(self.scales), offsets=offsets
        )


Matrix = Tensor | QuantizedMatrix


def can_fuse(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    return first.layout == second.layout and torch.equal(first.columns, second.columns)


def fuse(parts: Sequence[Matrix]) -> Matrix:
    """One under the other. `can_fuse` must hold."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([dense(part) for part in parts])
    return replace(first, **_by_row(parts, torch.cat))


def _by_row(matrices: Sequence[Matrix], combine: Callable[[list[Tensor]], Tensor]) -> dict[str, Any]:
    """Combine each of their tensors that has a row per output."""
    names = ("codes", "scales", "offsets", "sub_scales", "sub_offsets")
    present = [name for name in names if getattr(matrices[0], name) is not None]
    return {name: combine([getattr(each, name) for each in matrices]) for name in present}


def stack(experts: Sequence[Matrix]) -> Matrix | None:
    """As `fuse`, but each keeps its own order of inputs. None if their layouts differ in more than that."""
    if all(can_fuse(experts[0], each) for each in experts):
        return fuse(experts)
    matrices = [each for each in experts if isinstance(each, QuantizedMatrix) and each.sub_scales is None]
    if len(matrices) < len(experts) or len({replace(each.layout, group_size=0) for each in matrices}) > 1:
        return None
    size, depth = math.gcd(*(each.layout.group_size for each in matrices)), max(each.depth for each in matrices)
    matrices = [each._resized(size, depth) for each in matrices]
    fused = fuse(matrices)
    assert isinstance(fused, QuantizedMatrix)
    return replace(fused, input_columns=torch.cat([each.columns for each in matrices]))


def map_rows(matrix: Matrix, function: Callable[[Tensor], Tensor]) -> Matrix:
    return function(matrix) if isinstance(matrix, Tensor) else matrix.map_rows(function)


def dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()
