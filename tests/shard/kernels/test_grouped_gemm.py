"""The kernels of experts and adapters: against plain arithmetic, and alone against together."""

import math

import pytest
import torch
from torch.testing import assert_close

from phalanx_shard.kernels.cpu import pairs
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.interface import ExpertRouting
from phalanx_shard.platform.resources import Cores
from phalanx_shard.quantization.rounding import quantize_int8
from tests.support.routings import ROUTINGS

PAIRS = pytest.param("pairs", marks=pytest.mark.skipif(not pairs.AVAILABLE, reason="needs AVX-512 BF16"))


@pytest.mark.parametrize("storage", [torch.float32, torch.float16, torch.bfloat16, torch.int8, PAIRS], ids=str)
@pytest.mark.parametrize(
    ("rows", "repeats", "groups", "outputs", "depth"),
    [(1, 1, 1, 1, 1), (5, 3, 7, 11, 33), (3, 2, 4, 450, 64), (300, 1, 2, 95, 7)],
)
@pytest.mark.parametrize("adds", [False, True])
def test_grouped_linear(tuned, tuned_alone, reference, storage, rows, repeats, groups, outputs, depth, adds):
    x, weight, scales = torch.randn(rows, depth), torch.randn(groups * outputs, depth), None
    if storage == "pairs":
        tuned, tuned_alone = (CpuKernels(Cores(count), bfloat16_products=True) for count in (2, 1))
        x, storage = x.bfloat16().float(), torch.bfloat16
    weight, scales = quantize_int8(weight) if storage == torch.int8 else (weight.to(storage), None)
    ids = torch.randint(-1 if adds else 0, groups, (rows * repeats,), dtype=torch.int32)
    bias = torch.randn(groups * outputs) if repeats > 1 else None
    onto = torch.randn(len(ids), outputs) if adds else None

    def product(kernels, x, ids, onto):
        grouping = kernels.group_rows(ids, groups)
        return kernels.grouped_linear(x, kernels.pack(weight, bias, scales), grouping, onto.clone() if adds else None)

    matrices = (weight.float() * (1 if scales is None else scales[:, None])).view(groups, outputs, depth)
    expected = torch.einsum("roi,ri->ro", matrices[ids], x.repeat_interleave(repeats, 0))
    expected += 0 if bias is None else bias.view(groups, outputs)[ids]
    expected = torch.where(ids[:, None] < 0, onto, onto + expected) if adds else expected
    together = product(tuned, x, ids, onto)
    assert_close(together, expected, atol=1e-4, rtol=1e-4)
    assert_close(product(reference, x, ids, onto), expected, atol=1e-4, rtol=1e-4)
    for row in range(0, len(ids), 7):
        alone = product(tuned_alone, x[row // repeats, None], ids[row, None], onto[row, None] if adds else None)
        assert torch.equal(alone[0], together[row])


def test_rows_are_grouped_in_order(tuned, reference):
    for kernels in (tuned, reference):
        grouping = kernels.group_rows(torch.tensor([3, -1, 0, 3, 0, -1, 3], dtype=torch.int32), 5)
        assert (grouping.order[:5].tolist(), grouping.starts.tolist()) == ([2, 4, 0, 3, 6], [0, 2, 2, 2, 5, 5])


@pytest.mark.parametrize(("experts", "routing"), ROUTINGS.values(), ids=ROUTINGS)
def test_choosing_and_mixing(tuned, reference, experts, routing):
    logits, x = (3 * torch.randn(19, experts)).round(), torch.randn(19 * routing.per_row, 45)  # with ties
    chosen, shares = tuned.choose_experts(logits.clone(), routing)
    assert_close((chosen, shares), reference.choose_experts(logits, routing))
    assert_close(tuned.mix(x, shares), reference.mix(x, shares.contiguous()))


def test_a_bad_row_has_valid_experts_and_harms_no_other(tuned, reference):
    logits = torch.randn(5, 6)
    logits[0], logits[1, 3], logits[2, 1], logits[3] = math.nan, math.nan, math.inf, -math.inf
    for kernels in (tuned, reference):
        chosen, shares = kernels.choose_experts(logits.clone(), ExpertRouting(2, normalize=True))
        assert set(chosen.tolist()) <= set(range(6))
        assert shares.isfinite().all(dim=1).tolist() == [False] * 4 + [True]
