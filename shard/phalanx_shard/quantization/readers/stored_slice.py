"""What the readers share: a slice of a stored matrix, its tensors and scales, and unpacking codes from words."""

from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.tensor_files import FLOATS, TensorFiles
from phalanx_shard.quantization.matrix import QuantizedMatrix
from phalanx_shard.quantization.schemes import Scheme


@dataclass(frozen=True)
class StoredSlice:
    files: TensorFiles
    name: str  # of the dense tensor that it stands for: a layer's `.weight`, or a stack of experts
    scheme: Scheme
    shape: tuple[int, ...]  # [outputs, inputs], after the experts if it is a stack
    spans: tuple[range, ...]

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def rows(self) -> tuple[slice, ...]:
        """An index for all axes but the inputs."""
        return tuple(slice(span.start, span.stop) for span in self.spans[:-1])

    @property
    def inputs(self) -> slice:
        return slice(self.spans[-1].start, self.spans[-1].stop)

    @property
    def num_groups(self) -> int:
        return -(-self.shape[-1] // (self.scheme.group_size or self.shape[-1]))

    def words(self, count: int) -> int:
        """How many int32 hold so many codes."""
        return -(-count * self.scheme.bits // 32)

    def by_group(self, name: str, dtypes: tuple[str, ...] = FLOATS) -> Tensor:
        """Scales or zero points that are stored by tensor, output, group or block, as [..., rows, all groups]."""
        *experts, outputs, _ = self.shape
        height = self.scheme.group_rows
        if height is None:
            height = int(name in self.files and outputs in self.files.describe(name).shape[len(experts) :])
        height = height or outputs
        grid = self.files.tensor(name, (*experts, -(-outputs // height), self.num_groups), dtypes, any_rank=True)
        if height == 1:
            return grid[self.rows]
        return grid[self.rows[:-1]][..., torch.arange(outputs)[self.rows[-1]] // height, :]

    def group_of_input(self, name: str) -> Tensor | None:
        """For all the inputs, from act-order's `g_idx`."""
        if name not in self.files and not self.scheme.is_reordered:
            return None
        groups = self.files.tensor(name, self.shape[-1:], ("I32", "I64"))
        if not self.scheme.is_reordered and (groups == -1).all():  # compressed-tensors' way to leave it unset
            return None
        if groups.min() < 0 or groups.max() >= self.num_groups:
            self.reject(f"{name} names a group outside the {self.num_groups} that config.json implies")
        return groups

    def matrix(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
    ) -> QuantizedMatrix:
        """From the slice's codes, and its rows' scales and zero points for all groups. Integers are unsigned."""
        scheme = self.scheme
        if not scales.isfinite().all():
            self.reject("some of its scales are not finite")
        if zeros is not None and scheme.is_symmetric and (zeros != 2 ** (scheme.bits - 1)).any():
            scheme = replace(scheme, is_symmetric=False)  # the writers' own code also goes by the tensor
        offsets = None if zeros is None or scheme.is_symmetric else scales.float() * -zeros.float()
        return sliced_matrix(scheme, self.spans[-1], codes, scales, offsets, groups)

    def reject(self, reason: str) -> NoReturn:
        raise FatalError(f"the quantized layer {self.layer} is damaged or inconsistent: {reason}")


def sliced_matrix(
    scheme: Scheme, span: range, codes: Tensor, scales: Tensor, offsets: Tensor | None, groups: Tensor | None
) -> QuantizedMatrix:
    """Only the codes are already cut to this span of the inputs."""
    if groups is None:
        groups = torch.arange(span.stop) // (scheme.group_size or span.stop)
    groups = groups[span.start : span.stop]
    used = slice(int(groups.min()), int(groups.max()) + 1)
    return QuantizedMatrix.of(
        scheme.layout(str(scales.dtype).removeprefix("torch.")),
        codes.flatten(0, -2),
        scales[..., used].flatten(0, -2),
        None if offsets is None else offsets[..., used].flatten(0, -2),
        group_of_input=groups - used.start,
    )


def unpack(words: Tensor, bits: int, span: slice) -> Tensor:
    """A span of the codes along the last axis, one to a byte. A word's lowest bits hold its first code."""
    per_word = 8 * words.itemsize // bits
    first = span.start // per_word
    own = words[..., first : -(-span.stop // per_word)]
    codes = own.reshape(-1).contiguous().view(torch.uint8)
    if bits == 4:  # spreading each byte over two is several times faster than interleaving two tensors
        pairs = codes.to(torch.int16)
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes.view(*own.shape[:-1], -1)[..., span.start - first * per_word : span.stop - first * per_word]
