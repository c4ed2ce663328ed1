"""The tuned kernels against the reference ones, and against themselves in other batches."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.cpu import pairs
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.kernels.cpu.tiles import PANEL, PANELS_AT_ONCE
from phalanx_shard.kernels.interface import Activation, AttentionSpec, NormSpec
from phalanx_shard.platform.resources import Cores
from phalanx_shard.quantization.rounding import quantize_int8
from phalanx_shard.self_check.kernels import with_latent_values
from tests.support.kv_cache import check_extreme_values

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]
NEEDS_PAIRS = pytest.mark.skipif(not pairs.AVAILABLE, reason="needs AVX-512 BF16")


def random_weight(dtype, *shape):
    """The weight, and its scales if it has any."""
    return quantize_int8(torch.randn(shape)) if dtype == torch.int8 else (torch.randn(shape).to(dtype), None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "depth"), [(1, 1, 1), (2, 700, 9), (5, 33, 7), (51, 999, 64), (131, 2100, 77)]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear(tuned, tuned_alone, reference, dtype, rows, outputs, depth, has_bias):
    x, (weight, scales) = torch.randn(rows, depth), random_weight(dtype, outputs, depth)
    bias = torch.randn(outputs) if has_bias else None
    packed = tuned.pack(weight, bias, scales)
    together = tuned.linear(x, packed)
    assert_close(together, reference.linear(x, reference.pack(weight, bias, scales)), atol=1e-4, rtol=1e-4)
    assert torch.equal(together, torch.cat([tuned_alone.linear(row[None], packed) for row in x]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_few_rows_take_any_number_of_panels_side_by_side(tuned_alone, dtype):
    x = torch.randn(len(PANELS_AT_ONCE), 9)
    for num_panels in range(1, 14):
        weight, scales = random_weight(dtype, num_panels * PANEL, 9)
        packed = tuned_alone.pack(weight, None, scales)
        one_panel_at_a_time = tuned_alone.linear(x, packed)
        for rows in range(1, len(x)):
            assert torch.equal(tuned_alone.linear(x[:rows], packed), one_panel_at_a_time[:rows])


@NEEDS_PAIRS
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(1, 1, 1), (5, 33, 7), (131, 2100, 78)])
def test_bfloat16_products_round_only_their_inputs(rows, outputs, depth):
    kernels = CpuKernels(Cores(2), bfloat16_products=True)
    x, weight, bias = torch.randn(rows, depth), torch.randn(outputs, depth).bfloat16(), torch.randn(outputs)
    packed = kernels.pack(weight, bias)
    together = kernels.linear(x, packed)
    assert_close(together, x.bfloat16().float() @ weight.float().T + bias, atol=1e-4, rtol=1e-4)
    assert torch.equal(together, torch.cat([kernels.linear(row[None], packed) for row in x]))
    assert torch.equal(kernels.embed(torch.arange(outputs, dtype=torch.int32), packed, 0), weight.float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(tuned, reference, dtype):
    (table, scales), ids = random_weight(dtype, 45, 19), torch.arange(70, dtype=torch.int32)
    expected = torch.cat(
        [torch.zeros(10, 19), table.float() * (1 if scales is None else scales[:, None]), torch.zeros(15, 19)]
    )
    for kernels in (tuned, reference):
        assert torch.equal(kernels.embed(ids, kernels.pack(table, None, scales), 10), expected)


@pytest.mark.parametrize("width", [3, 16, 77])
@pytest.mark.parametrize("subtract_mean", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_add_and_norm(tuned, reference, width, subtract_mean, has_residual):
    x, residual = torch.randn(19, width) + 2, torch.randn(19, width) if has_residual else None
    norm = NormSpec(torch.randn(width), torch.randn(width) if subtract_mean else None, 1e-5, subtract_mean)
    assert_close(tuned.add_and_norm(x, residual, norm), reference.add_and_norm(x, residual, norm), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
def test_activate(tuned, reference, activation, gated):
    x = torch.randn(4, 74) * torch.tensor([[0.01], [1], [5], [300]])
    assert_close(tuned.activate(x, activation, gated), reference.activate(x, activation, gated))


SPECS = {
    "grouped": AttentionSpec(64, (0, 0, 0, 1, 1, 1), 0.125),
    "uneven": AttentionSpec(10, (0, 1, 1, 1, 2), 0.3),
    "one large group": AttentionSpec(40, (0,) * 29, 0.2),
    "window": AttentionSpec(16, (0, 1), 0.25, window=37),
    "soft cap": AttentionSpec(16, (0, 0), 1.0, soft_cap=3.0),
    "alibi": AttentionSpec(16, (0, 1), 0.25, alibi_slopes=torch.tensor([0.5, 0.01])),
    "sinks": AttentionSpec(16, (0, 0, 1), 0.25, window=9, sinks=torch.tensor([2.0, -30.0, 200.0])),
}
LATENT = AttentionSpec(51, (0,) * 16 + (1,) * 3, 0.2, latent_size=45)
BLOCKS = [[7, 2, 9, 4], [1], [8, 3, 5]]
LENGTHS = [117, 1, 65]


def run_attention(kernels, spec, inputs, rotary, chunk_size, dtype):
    """Feed all the sequences in chunks, and return each one's outputs."""
    cache = kernels.new_cache(spec, 10, dtype)
    for part in cache:
        part.view(torch.int8).fill_(-1)  # NaN in every format
    outputs = [[] for _ in inputs]
    for first in range(0, max(LENGTHS), chunk_size):
        parts = {index: qkv[first : first + chunk_size] for index, qkv in enumerate(inputs) if len(qkv) > first}
        chunks = [Chunk([0] * len(part), first, BLOCKS[index]) for index, part in parts.items()]
        batch = Batch.of(chunks, kernels.device)
        queries = kernels.rotate_and_cache(torch.cat(list(parts.values())), rotary, cache, spec, batch)
        attended = kernels.attend(queries, cache, spec, batch).split([len(part) for part in parts.values()])
        for index, rows in zip(parts, attended, strict=True):
            outputs[index].append(rows)
    return torch.cat([rows for output in outputs for rows in output])


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize(
    ("dtype", "rotated"),
    [
        (torch.float32, 0),
        (torch.float32, 6),
        (torch.float16, None),
        (torch.int8, 0),  # or else keys that differ in their last bit could get different codes
        pytest.param(torch.bfloat16, None, marks=NEEDS_PAIRS),
    ],
)
def test_attention(tuned, tuned_alone, reference, spec, dtype, rotated):
    angles = torch.randn(128, (spec.head_size if rotated is None else rotated) // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if angles.numel() else None
    inputs = [
        torch.randn(length, (spec.num_query_heads + 2 * spec.num_kv_heads) * spec.head_size) for length in LENGTHS
    ]
    whole = run_attention(tuned, spec, inputs, rotary, 128, dtype)
    tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 3e-2, torch.int8: 1e-5}[dtype]
    assert_close(whole, run_attention(reference, spec, inputs, rotary, 50, dtype), atol=tolerance, rtol=1e-4)
    for kernels, chunk_size in ((tuned, 1), (tuned_alone, 13), (tuned, 32)):
        assert torch.equal(whole, run_attention(kernels, spec, inputs, rotary, chunk_size, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, pytest.param(torch.bfloat16, marks=NEEDS_PAIRS)], ids=str)
def test_latent_attention(tuned, tuned_alone, reference, dtype):
    angles = torch.randn(128, 3)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    inputs = [with_latent_values(torch.randn(length, sum(LATENT.qkv_widths)), LATENT) for length in LENGTHS]
    whole, exact = (
        run_attention(tuned, LATENT, inputs, rotary, 128, dtype),
        run_attention(reference, LATENT, inputs, rotary, 50, torch.float32),
    )
    assert_close(whole, exact, atol=1e-5 if dtype == torch.float32 else 0.1, rtol=1e-4)
    assert torch.equal(whole, run_attention(tuned_alone, LATENT, inputs, rotary, 13, dtype))


def test_an_int8_cache_is_close_to_an_exact_one(tuned):
    spec = SPECS["grouped"]
    inputs = [torch.randn(length, 10 * spec.head_size) for length in LENGTHS]
    rounded, exact = (run_attention(tuned, spec, inputs, None, 128, dtype) for dtype in (torch.int8, torch.float32))
    assert 0.002 < (rounded - exact).norm() / exact.norm() < 0.012


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_a_narrow_cache_takes_extreme_values(tuned, reference, dtype):
    for kernels in (tuned, reference):
        check_extreme_values(kernels, dtype)


@pytest.mark.models
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("features", "tests"), [("+avx,+avx2,+fma,+f16c", "test"), ("+sse2", "embed or narrow_cache or test_experts")]
)
def test_narrower_vectors(features, tests):
    """This directory again, compiled as for a processor without AVX-512, and for one without AVX or F16C."""
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-qx", Path(__file__).parent, "-m", "not models", "-k", tests]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
