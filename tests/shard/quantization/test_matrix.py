import pytest
import torch

from phalanx_shard.loader.dummy_weights import noise, quantized_noise
from phalanx_shard.quantization.layout import Layout
from phalanx_shard.quantization.matrix import QuantizedMatrix, can_fuse, fuse, stack
from phalanx_shard.quantization.rounding import quantize_fp8, quantize_int4
from tests.support.layouts import LAYOUTS

SPANS = [range(256, 512), range(64, 448), range(160, 320), range(10, 77), range(700, 768)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_ranks_inputs_are_cut_without_loss(name):
    whole = quantized_noise(LAYOUTS[name], 5, 768)
    for span in SPANS:
        part = whole.take_inputs(span)
        assert torch.equal(part.dequantize(), whole.dequantize()[:, span.start : span.stop])
        assert part.depth % part.layout.group_size == 0 == part.layout.group_size % 32
        assert part.depth < len(span) + 64 and (part.input_columns is None) == (span.start % 32 == 0 == len(span) % 32)


@pytest.mark.parametrize(("width", "size"), [(576, 128), (54, 0), (100, 48), (512, 128)])
@pytest.mark.parametrize("is_scattered", [False, True])
def test_any_groups_become_whole_blocks(width, size, is_scattered):
    groups = (torch.randperm(width) if is_scattered else torch.arange(width)) // (size or width)
    codes, (scales, offsets) = torch.randint(16, (3, width), dtype=torch.uint8), torch.randn(2, 3, groups.max() + 1)
    matrix = QuantizedMatrix.of(Layout(4, size, has_offsets=True), codes, scales, offsets, group_of_input=groups)
    expected = scales[:, groups] * codes + offsets[:, groups]
    assert torch.equal(matrix.dequantize(), expected) and matrix.layout.group_size % 32 == 0
    assert torch.equal(matrix.take_inputs(range(20, 50)).dequantize(), expected[:, 20:50])


def test_experts_keep_their_own_order_of_inputs():
    whole = [quantized_noise(LAYOUTS["GPTQ"], 4, 512, seed, is_reordered=True) for seed in range(3)]
    for experts in (whole, [each.take_inputs(range(100, 300)) for each in whole]):
        assert not can_fuse(*experts[:2])
        assert torch.equal(stack(experts).dequantize(), torch.cat([each.dequantize() for each in experts]))
    assert stack([whole[0], quantized_noise(LAYOUTS["GPTQ 8"], 4, 512)]) is None


def test_fusing_keeps_every_part():
    parts = [quantized_noise(LAYOUTS["Q4_K"], rows, 512, seed=rows) for rows in (3, 5)]
    assert can_fuse(*parts) and not can_fuse(parts[0], parts[0].dequantize())
    assert torch.equal(fuse(parts).dequantize(), torch.cat([each.dequantize() for each in parts]))


@pytest.mark.parametrize(("quantize", "bound"), [(quantize_int4, 0.09), (quantize_fp8, 0.03)])
def test_rounding_errors_are_those_of_the_type(quantize, bound):
    weight = noise(40, 101, scale=0.02)
    weight[3] = 0
    rounded = quantize(weight).dequantize()
    assert bound / 2 < (rounded - weight).norm() / weight.norm() < bound and not rounded[3].any()
