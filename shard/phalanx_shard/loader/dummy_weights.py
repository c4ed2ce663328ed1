"""Dummy weights, random or on the meta device: for the self-check, and to size a model that is not downloaded."""

import math
import zlib

import torch
from torch import Tensor

from phalanx_shard.quantization.layout import Layout
from phalanx_shard.quantization.matrix import Matrix, QuantizedMatrix
from phalanx_shard.quantization.readers.stored_slice import sliced_matrix
from phalanx_shard.quantization.schemes import Quantization, Scheme

_PERIOD = 65521  # a prime, so that the rows of a matrix differ


def noise(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Normal numbers on the host. They repeat after a while, since drawing billions would take minutes."""
    count = math.prod(shape)
    drawn = torch.randn(min(count, _PERIOD), generator=torch.Generator().manual_seed(seed)) * scale
    return drawn.to(dtype).repeat(-(-count // _PERIOD))[:count].view(shape)


def quantized_noise(
    layout: Layout, outputs: int, inputs: int, seed: int = 0, is_reordered: bool = False
) -> QuantizedMatrix:
    """Every code occurs, and activations stay near 1. If reordered, the groups are scattered over the inputs."""

    def integers(count: int, low: int, high: int, salt: int) -> Tensor:
        drawn = torch.randint(low, high, (_PERIOD,), generator=torch.Generator().manual_seed(8 * seed + salt))
        return drawn.to(torch.int16).repeat(-(-outputs * count // _PERIOD))[: outputs * count].view(outputs, count)

    codes, size = integers(inputs, 0, 2**layout.bits, 0).to(torch.uint8), layout.group_size or inputs
    if layout.is_fp8:
        codes[codes & 127 == 127] = 0  # NaN
    step = inputs**-0.5 / (100 if layout.is_fp8 else max(layout.table, default=2 ** (layout.bits - 1)))
    step /= 16 if layout.subgroup_size else 1
    scales = integers(-(-inputs // size), 500, 1500, 1) * (step / 1000)
    offsets = scales * integers(scales.shape[1], 800, 1200, 2) / 1000 * (layout.zero - 2 ** (layout.bits - 1))
    subs: list[Tensor | None] = [None, None]
    for index in range((1 + layout.has_offsets) * bool(layout.subgroup_size)):
        subs[index] = integers(inputs // layout.subgroup_size, -32, 32, 3 + index).to(torch.int8)
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // size if is_reordered else None
    return QuantizedMatrix.of(layout, codes, scales, offsets if layout.has_offsets else None, subs[0], subs[1], groups)


class DummyWeights:
    """Has every tensor that it is asked for, of a size that keeps activations near 1."""

    lacks_wrapper = False

    def __init__(self, dtype: torch.dtype, quantization: Quantization | None = None) -> None:
        self.dtype, self._quantization = dtype, quantization

    def __contains__(self, name: str) -> bool:
        return True

    def differ(self, first: str, second: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor:
        return self.whole(name, shape)[tuple(slice(span.start, span.stop) for span in spans)]

    def read_matrix(self, name: str, shape: tuple[int, ...], *spans: range) -> Matrix:
        if (scheme := self._scheme_of(name)) is None:
            return self.read(name, shape, *spans).flatten(0, -2)
        return self._quantized(scheme, math.prod(map(len, spans[:-1])), shape[-1], spans[-1])

    def is_transposed(self, name: str) -> bool:
        return self._scheme_of(name) is None

    def _scheme_of(self, name: str) -> Scheme | None:
        return self._quantization.expected_scheme(name.removesuffix(".weight")) if self._quantization else None

    def _quantized(self, scheme: Scheme, rows: int, inputs: int, span: range) -> QuantizedMatrix:
        layout = scheme.layout(str(self.dtype).removeprefix("torch."))
        return quantized_noise(layout, rows, inputs, is_reordered=scheme.is_reordered).take_inputs(span)

    def whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        scale = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        values = noise(*shape, scale=scale, dtype=self.dtype, seed=zlib.crc32(name.encode()))
        return values + 1 if len(shape) == 1 and name.endswith(".weight") else values


class MetaWeights(DummyWeights):
    """Tensors on the meta device, which have shapes and take no memory."""

    def __init__(self, dtype: torch.dtype, quantization: Quantization | None = None) -> None:
        super().__init__(dtype, quantization)
        self.shapes: dict[str, tuple[int, ...]] = {}  # of all that were asked for

    def whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, dtype=self.dtype, device="meta")

    def _quantized(self, scheme: Scheme, rows: int, inputs: int, span: range) -> QuantizedMatrix:
        """Act-order pads a slice by how its groups are scattered, for which a random order stands in."""
        size, order = scheme.group_size or inputs, torch.Generator().manual_seed(0)
        groups = torch.randperm(inputs, generator=order) // size if scheme.is_reordered else None
        codes = torch.empty(rows, len(span), dtype=torch.uint8, device="meta")
        scales = torch.empty(rows, -(-inputs // size), dtype=self.dtype, device="meta")
        return sliced_matrix(scheme, span, codes, scales, None if scheme.is_symmetric else scales, groups)
