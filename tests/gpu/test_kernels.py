"""The Triton kernels against the reference ones: on a GPU if there is one, or else interpreted on the CPU.

The reference always runs on the CPU in float32, on inputs that have been rounded to the precision under test.
"""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from phalanx.internal.protocol import NULL_BLOCK, blocks_for
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.interface import Activation, AttentionSpec, Draw, ExpertRouting, HeadNorms, NormSpec
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.quantization.rounding import quantize_int8
from phalanx_shard.self_check.kernels import with_latent_values
from tests.support.kv_cache import check_extreme_values
from tests.support.routings import ROUTINGS, on_device
from tests.support.triton_attention import SHORT_SEGMENTS, padded
from tests.support.triton_interpreter import bounds_checked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

INTERPRETED = not torch.cuda.is_available()
CPU = torch.device("cpu")
DEVICE = CPU if INTERPRETED else torch.device("cuda", 0)
ON_GPU = pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
HALVES = [torch.float16, torch.bfloat16]
TOLERANCES = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int8: 5e-2}
REFERENCE = ReferenceKernels(CPU, torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[torch.float32, *HALVES], ids=str)
def tuned(request):
    return CudaKernels(DEVICE, request.param)


@pytest.fixture(params=HALVES, ids=str)
def tuned_half(request):
    return CudaKernels(DEVICE, request.param)


def randn(kernels, *shape):
    return torch.randn(shape).to(kernels.dtype).float()


def moved(kernels, x):
    """A matrix becomes a column slice, with NaN on both sides."""
    if x is None:
        return None
    x = x.to(DEVICE, kernels.dtype)
    return x if x.dim() == 1 else torch.nn.functional.pad(x, (16, 16), value=math.nan)[:, 16:-16]


def assert_matches(kernels, actual, expected, precision=None):
    tolerance = max(TOLERANCES[kernels.dtype], TOLERANCES[precision or kernels.dtype])
    assert actual.dtype == kernels.dtype
    assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("rows", "outputs", "depth", "has_bias"),
    [
        (1, 1, 1, False),
        (5, 33, 300, True),
        (67, 95, 144, False),
        (261, 130, 77, True),
        *(pytest.param(rows, 6144, 4096, False, marks=ON_GPU) for rows in (1, 200, 700)),
    ],
)
@pytest.mark.parametrize("quantized", [False, True])
def test_linear(tuned, rows, outputs, depth, has_bias, quantized):
    x, bias = randn(tuned, rows, depth), randn(tuned, outputs) if has_bias else None
    weight = (torch.randn(depth, outputs) / depth**0.5).to(tuned.dtype).T
    weight, scales = quantize_int8(weight) if quantized else (weight, None)
    actual = tuned.linear(moved(tuned, x), tuned.pack(weight, bias, scales))
    assert_matches(tuned, actual, REFERENCE.linear(x, REFERENCE.pack(weight, bias, scales)))


@pytest.mark.parametrize(
    ("rows", "repeats", "groups", "outputs", "depth", "quantized", "adds"),
    [
        (1, 1, 1, 1, 1, False, False),
        (3, 3, 11, 33, 300, True, False),
        (150, 1, 3, 70, 16, False, True),
        (550, 2, 2, 17, 40, False, False),
        *(pytest.param(rows, 8, 128, 1536, 2048, rows == 1, False, marks=ON_GPU) for rows in (1, 700, 5000)),
    ],
)
def test_grouped_linear(tuned, rows, repeats, groups, outputs, depth, quantized, adds):
    x, weight = randn(tuned, rows, depth), (torch.randn(groups * outputs, depth) / depth**0.5).to(tuned.dtype)
    weight, scales = quantize_int8(weight) if quantized else (weight, None)
    ids = torch.randint(-1 if adds else 0, groups, (rows * repeats,), dtype=torch.int32)
    onto = randn(tuned, len(ids), outputs) if adds else None
    ours, theirs = tuned.group_rows(ids.to(DEVICE), groups), REFERENCE.group_rows(ids, groups)
    assert ours.starts.tolist() == theirs.starts.tolist()
    bias = randn(tuned, groups * outputs) if repeats > 1 else None
    actual = tuned.grouped_linear(moved(tuned, x), tuned.pack(weight, bias, scales), ours, moved(tuned, onto))
    assert_matches(tuned, actual, REFERENCE.grouped_linear(x, REFERENCE.pack(weight, bias, scales), theirs, onto))


@pytest.mark.parametrize(("experts", "routing"), ROUTINGS.values(), ids=ROUTINGS)
def test_choosing_and_mixing_experts(tuned, experts, routing):
    logits, x = (3 * torch.randn(4, experts)).round(), randn(tuned, 4 * routing.per_row, 1040)  # with ties
    chosen, shares = tuned.choose_experts(moved(tuned, logits), on_device(routing, DEVICE))
    assert_close((chosen, shares), REFERENCE.choose_experts(logits, routing), check_device=False)
    assert_matches(tuned, tuned.mix(moved(tuned, x), shares), REFERENCE.mix(x, shares.cpu()))


def test_a_bad_row_has_valid_experts_and_harms_no_other(tuned_half):
    logits = torch.randn(5, 6)
    logits[0], logits[1, 3], logits[2, 1], logits[3] = math.nan, math.nan, math.inf, -math.inf
    chosen, shares = tuned_half.choose_experts(moved(tuned_half, logits), ExpertRouting(2, normalize=True))
    assert set(chosen.tolist()) <= set(range(6))
    assert shares.isfinite().all(dim=1).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(("width", "quantized"), [(19, False), (1040, True)])
def test_embed(tuned, width, quantized):
    table, scales = quantize_int8(torch.randn(45, width)) if quantized else (randn(tuned, 45, width), None)
    ids = torch.tensor([0, 9, 10, 31, 54, 55, 2**31 - 1], dtype=torch.int32)
    actual = tuned.embed(ids.to(DEVICE), tuned.pack(table, None, scales), 10)
    assert_matches(tuned, actual, REFERENCE.embed(ids, REFERENCE.pack(table, None, scales), 10))


@pytest.mark.parametrize("width", [77, 4096])
@pytest.mark.parametrize("subtract_mean", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_add_and_norm(tuned, width, subtract_mean, has_residual):
    x = (torch.randn(3, width) * torch.tensor([[1e-3], [1], [500]]) + 2e-3).to(tuned.dtype).float()
    residual = x.flip(1).abs() if has_residual else None
    norm = NormSpec(randn(tuned, width), randn(tuned, width) if subtract_mean else None, 1e-5, subtract_mean)
    norm_there = replace(norm, weight=moved(tuned, norm.weight), bias=moved(tuned, norm.bias))
    actual = tuned.add_and_norm(moved(tuned, x), moved(tuned, residual), norm_there)
    for part, expected in zip(actual, REFERENCE.add_and_norm(x, residual, norm), strict=True):
        assert_matches(tuned, part, expected)


@pytest.mark.parametrize(("head_size", "kv_head_of_query", "kinds"), [(10, (0, 0, 1), 3), (128, (0,) * 9, 2)])
def test_norm_heads(tuned, head_size, kv_head_of_query, kinds):
    spec, weights = AttentionSpec(head_size, kv_head_of_query, 1.0), torch.randn(kinds, head_size)
    expected = randn(tuned, 3, (spec.num_query_heads + 2 * spec.num_kv_heads) * head_size)
    actual = moved(tuned, expected)
    tuned.norm_heads(actual, HeadNorms(weights.to(DEVICE), 1e-6), spec)
    REFERENCE.norm_heads(expected, HeadNorms(weights, 1e-6), spec)
    assert_matches(tuned, actual, expected)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
def test_activate(tuned, activation, gated):
    x = (torch.randn(3, 2062) * torch.tensor([[0.01], [2], [40]])).to(tuned.dtype).float()
    assert_matches(tuned, tuned.activate(moved(tuned, x), activation, gated), REFERENCE.activate(x, activation, gated))


def attend_in_steps(kernels, spec, steps, inputs, rotary, cache_dtype, first_block=1):
    """A step maps sequences to their (first position, rows). Ours run every second one padded."""
    lengths = {name: first + rows for step in steps for name, (first, rows) in step.items()}
    counts = [blocks_for(length) for length in lengths.values()]
    shuffled = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(1)) + first_block
    *owned, unwritten = (part.tolist() for part in shuffled.split([*counts, 1]))
    blocks = dict(zip(lengths, owned, strict=True))
    for name in ("alibi_slopes", "sinks"):
        if (by_head := getattr(spec, name)) is not None:
            spec = replace(spec, **{name: by_head.to(kernels.device)})
    cache = kernels.new_cache(spec, first_block + len(shuffled), cache_dtype)
    for part in cache:
        part.view(torch.int8)[NULL_BLOCK] = part.view(torch.int8)[first_block:] = -1  # NaN in every type

    outputs, is_tuned = [], isinstance(kernels, CudaKernels)
    for step, qkv in zip(steps, inputs, strict=True):
        chunks = [Chunk([0] * rows, first, blocks[name] + 5 * unwritten) for name, (first, rows) in step.items()]
        batch = Batch.of(chunks, kernels.device)
        rows = len(qkv)
        if is_tuned and len(outputs) % 2:
            batch = padded(batch, rows + 2, len(step) + 3, 4096)
            qkv = torch.nn.functional.pad(qkv, (0, 0, 0, 2), value=math.nan)
        if is_tuned:
            batch, qkv = replace(batch, spans=None), moved(kernels, qkv)
        table = None if rotary is None else rotary.to(kernels.device)
        with bounds_checked():
            queries = kernels.rotate_and_cache(qkv, table, cache, spec, batch)
            outputs.append(kernels.attend(queries, cache, spec, batch)[:rows])
    return torch.cat(outputs)


def check_attention(tuned, spec, steps, rotated=None, cache_dtype=None, first_block=1):
    shapes = [(sum(rows for _, rows in step.values()), sum(spec.qkv_widths)) for step in steps]
    inputs = [with_latent_values(randn(tuned, *shape), spec) for shape in shapes]
    longest = max(first + rows for step in steps for first, rows in step.values())
    angles = 3 * torch.randn(longest, (spec.head_size if rotated is None else rotated) // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if angles.numel() else None
    actual = attend_in_steps(tuned, spec, steps, inputs, rotary, cache_dtype or tuned.dtype, first_block)
    assert_matches(tuned, actual, attend_in_steps(REFERENCE, spec, steps, inputs, rotary, torch.float32), cache_dtype)


RAGGED = [
    {"a": (0, 1), "b": (0, 45), "c": (0, 3)},
    {"c": (3, 2), "b": (45, 22), "d": (0, 1), "a": (1, 1)},
    {"b": (67, 1), "a": (2, 1)},
]
SPECS = {  # and how many dimensions are rotated, if not all
    "grouped": (AttentionSpec(64, (0, 0, 0, 1, 1, 1), 0.125), None),
    "uneven": (AttentionSpec(10, (0, 1, 1, 1, 2), 0.3), 6),
    "one large group": (AttentionSpec(16, (0,) * 19, 0.2), 0),
    "window": (AttentionSpec(80, (0, 0, 0, 0), 0.11, window=7), 32),
    "soft cap": (AttentionSpec(256, (0, 0), 0.1, soft_cap=3.0), None),
    "alibi": (AttentionSpec(96, (0, 1), 0.1, alibi_slopes=torch.tensor([0.5, 0.01])), 0),
    "sinks": (AttentionSpec(16, (0, 0, 1), 0.25, window=9, sinks=torch.tensor([2.0, -30.0, 200.0])), None),
    "latent": (AttentionSpec(27, (0,) * 16 + (1,) * 3, 0.2, latent_size=21), 6),
}


@pytest.mark.parametrize(("spec", "rotated"), SPECS.values(), ids=SPECS)
def test_attention(tuned_half, spec, rotated):
    check_attention(tuned_half, spec, RAGGED, rotated)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(torch.float32, torch.float32), (torch.float32, HALVES[-1]), (HALVES[-1], torch.float32)],
    ids=str,
)
def test_attention_with_float32(dtype, cache_dtype):
    spec = AttentionSpec(10, (0, 1, 1), 0.3, window=40, soft_cap=4.0, alibi_slopes=torch.tensor([0.3, 0.1, 0.01]))
    check_attention(CudaKernels(DEVICE, dtype), spec, RAGGED, cache_dtype=cache_dtype)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(torch.float32, "uneven"), (torch.float16, "window"), (torch.bfloat16, "grouped"), (torch.float32, "latent")],
    ids=str,
)
def test_attention_with_an_int8_cache(dtype, name):
    spec, rotated = SPECS[name]
    check_attention(CudaKernels(DEVICE, dtype), spec, RAGGED, rotated, torch.int8)


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.int8], ids=str)
def test_a_narrow_cache_takes_extreme_values(cache_dtype):
    check_extreme_values(CudaKernels(DEVICE, torch.float32), cache_dtype)


@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, 0), (torch.float16, 0), (torch.bfloat16, 50)], ids=str)
def test_split_contexts(dtype, window):
    """Tiles straddle the edges of segments, and the window has turns that need no mask."""
    kernels = CudaKernels(DEVICE, dtype)
    kernels.attention.tiling = SHORT_SEGMENTS
    steps = [{"long": (0, 60)}, {"short": (0, 2), "long": (60, 15)}, {"long": (75, 1), "short": (2, 3)}]
    check_attention(
        kernels,
        AttentionSpec(16, (0, 0), 0.25, window=window, sinks=torch.tensor([3.0, 0.0]) if window else None),
        steps,
        rotated=0,
    )


@pytest.mark.parametrize("window", [0, 20])
def test_rows_that_look_ahead_and_have_rope_positions_of_their_own(tuned_half, window):
    spec, qkv, outputs = AttentionSpec(16, (0, 0), 0.25, window=window), randn(tuned_half, 75, 64), []
    tuned_half.attention.tiling, positions = SHORT_SEGMENTS, torch.arange(75, dtype=torch.int32)
    extras = {
        "last_seen": positions.masked_fill((positions > 4) & (positions < 70), 69),
        "rope_positions": positions // 3,
    }
    angles = torch.randn(25, 8)
    for kernels in (tuned_half, REFERENCE):
        batch = Batch.of([Chunk([0] * 75, 0, [3, 1, 2])], kernels.device)
        batch = replace(batch, **{name: each.to(kernels.device) for name, each in extras.items()})
        cache, rotary = kernels.new_cache(spec, 4, kernels.dtype), torch.cat([angles.cos(), angles.sin()], dim=1)
        inputs = qkv.to(kernels.device, kernels.dtype)
        queries = kernels.rotate_and_cache(inputs, rotary.to(kernels.device), cache, spec, batch)
        outputs.append(kernels.attend(queries, cache, spec, batch))
    assert_matches(tuned_half, *outputs)


def test_blocks_before_the_window_are_not_read(tuned_half):
    spec = AttentionSpec(16, (0, 0), 0.25, window=20)
    cache, qkv = tuned_half.new_cache(spec, 4, tuned_half.dtype), randn(tuned_half, 70, 64).to(DEVICE, tuned_half.dtype)
    whole, last = (Batch.of([Chunk([0] * (70 - first), first, [1, 2, 3])], DEVICE) for first in (0, 67))
    queries = tuned_half.rotate_and_cache(qkv, None, cache, spec, whole)
    expected = tuned_half.attend(queries, cache, spec, whole)[67:]
    for part in cache:
        part[1] = math.nan
    assert torch.equal(tuned_half.attend(queries[67:], cache, spec, last), expected)


@ON_GPU
def test_latent_attention_at_full_size(tuned):
    spec = AttentionSpec(576, tuple(head // 16 for head in range(32)), 576**-0.5, latent_size=512)
    check_attention(tuned, spec, [{"long": (0, 3000), "short": (0, 5)}, {"long": (3000, 1), "short": (5, 3)}], 64)


@ON_GPU
@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
def test_attention_at_full_size(tuned, head_size):
    spec = AttentionSpec(head_size, tuple(head // 4 for head in range(8)), head_size**-0.5)
    steps = [
        {"long": (0, 9000)} | {index: (0, 1 + 7 * index) for index in range(40)},
        {"long": (9000, 1)},
        {index: (1 + 7 * index, 1) for index in range(40)} | {"long": (9001, 70)},
    ]
    check_attention(tuned, spec, steps)


@ON_GPU
def test_cache_beyond_two_billion_elements(tuned_half):
    if torch.cuda.mem_get_info(DEVICE)[0] < 10 << 30:
        pytest.skip("needs 10 GB of free memory")
    check_attention(tuned_half, AttentionSpec(128, (0, 0, 1, 1), 0.09), RAGGED, first_block=2**31 // (2 * 32 * 128))


PLAIN = Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, uniform=0.5)
DRAWS = [
    {"temperature": 0, "top_k": 3},
    {"temperature": 1e-5},
    {"temperature": 1.7},
    {"top_k": 1},
    {"top_k": 17},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"typical_p": 0.6},
    {"typical_p": 1e-9},
    {"temperature": 0.7, "top_k": 200, "top_p": 0.95, "min_p": 0.001, "typical_p": 0.9},
]


@pytest.fixture
def sampler():
    return CudaKernels(DEVICE, torch.float16)  # logits are float32 whatever the activations are


def sample(kernels, logits, changes):
    settings = torch.tensor([PLAIN._replace(**row) for row in changes], dtype=torch.float32, device=kernels.device)
    padded = torch.nn.functional.pad(logits.to(kernels.device), (1, 2), value=math.nan)
    return [part.cpu() for part in kernels.sample(padded[:, 1:-2], settings)]


@pytest.mark.parametrize(("vocab", "ties"), [(1003, False), (8300, True), pytest.param(128256, True, marks=ON_GPU)])
def test_sample(sampler, vocab, ties):
    logits = 4 * torch.randn(len(DRAWS), vocab)
    logits = logits.bfloat16().float() if ties else logits
    logits[:, ::5] = -math.inf
    changes = [row | {"uniform": torch.rand(()).item()} for row in DRAWS]
    tokens, scores = sample(sampler, logits, changes)
    expected_tokens, expected_scores = sample(REFERENCE, logits, changes)
    assert_close(scores.log_softmax(dim=1), expected_scores.log_softmax(dim=1), atol=1e-4, rtol=1e-4)
    assert_close(tokens, expected_tokens)


def test_draws_follow_the_distribution(sampler):
    probabilities = torch.zeros(25000)
    probabilities[[1, 8191, 16384, 20000]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    expected = {0: 1, 0.099: 1, 0.101: 8191, 0.299: 8191, 0.301: 16384, 0.601: 20000, 1 - 2**-24: 20000}
    tokens, _ = sample(sampler, probabilities.log().repeat(len(expected), 1), [{"uniform": cut} for cut in expected])
    assert tokens.tolist() == list(expected.values())


def test_ties_are_kept_and_greedy_takes_the_first(sampler):
    logits = torch.zeros(2, 9000)
    logits[:, [700, 8192 + 3, 8192 + 700]] = 2
    tokens, scores = sample(sampler, logits, [{"temperature": 0}, {"top_k": 1}])
    assert tokens.tolist() == [700, 8195]
    assert torch.equal(scores[1].isfinite(), logits[1] == 2)


@pytest.mark.parametrize("changes", [DRAWS[0], DRAWS[-1]], ids=["greedy", "filtered"])
def test_bad_rows_show_in_their_own_logprobs_only(sampler, changes):
    logits = torch.randn(5, 1003)
    logits[0, 7], logits[1], logits[2, 9], logits[3] = math.nan, math.nan, math.inf, -math.inf
    tokens, _ = sample(sampler, logits, [changes] * 5)
    assert all(0 <= token < 1003 for token in tokens.tolist())
    assert sampler.logprobs(logits.to(DEVICE), tokens.to(DEVICE), 2).chosen.isfinite().tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("top_n", [0, 20])
def test_logprobs(sampler, top_n):
    logits, tokens = 5 * torch.randn(3, 9100), torch.tensor([0, 9002, 8500], dtype=torch.int32)
    logits[2, :8400] = -math.inf
    actual = sampler.logprobs(logits.to(DEVICE)[:, :9003], tokens.to(DEVICE), top_n)
    assert_close(actual, REFERENCE.logprobs(logits[:, :9003], tokens, top_n), check_device=False)
