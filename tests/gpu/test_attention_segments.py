"""How the Triton attention divides its work, and that no division changes a bit of a row's result."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import blocks_for
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.cuda.attention_tiles import Chip, Tiling, tiling_for
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.interface import AttentionSpec
from tests.support.triton_attention import SHORT_SEGMENTS, padded
from tests.support.triton_interpreter import bounds_checked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

INTERPRETED = not torch.cuda.is_available()
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
H100 = Chip(90, 227 << 10, 132)
LLAMA_8B = AttentionSpec(128, tuple(head // 4 for head in range(32)), 128**-0.5)

# A GPU gets its own tiles, real heads, and a context of several of its segments.
HEAD_SIZE, STRETCH = (16, 1) if INTERPRETED else (128, 31)
CONTEXT = 110 * STRETCH
PLAIN = AttentionSpec(HEAD_SIZE, (0, 0, 0), HEAD_SIZE**-0.5)


@pytest.fixture(autouse=True)
def within_bounds():
    with bounds_checked():
        yield


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "spec"),
    [
        (torch.bfloat16, None, PLAIN),
        (torch.float32, torch.int8, PLAIN),
        (torch.float16, None, replace(PLAIN, alibi_slopes=torch.tensor([0.3, 0.02, 0.001], device=DEVICE))),
        (torch.float32, None, replace(PLAIN, window=70 * STRETCH, soft_cap=5.0)),  # no rounding hides a difference
    ],
    ids=["bfloat16", "an int8 cache", "float16 with ALiBi", "float32 with a window and a soft cap"],
)
def test_a_row_has_the_same_bits_in_any_step(dtype, cache_dtype, spec):
    torch.manual_seed(0)
    kernels = CudaKernels(DEVICE, dtype)
    tiling = SHORT_SEGMENTS if INTERPRETED else tiling_for(kernels.attention.chip)
    blocks = list(range(1, 1 + blocks_for(CONTEXT)))
    cache = kernels.new_cache(spec, 1 + len(blocks), cache_dtype or dtype)
    qkv = torch.randn(CONTEXT, (spec.num_query_heads + 2) * HEAD_SIZE).to(DEVICE, dtype)
    queries = kernels.rotate_and_cache(qkv, None, cache, spec, Batch.of([Chunk([0] * CONTEXT, 0, blocks)], DEVICE))
    split_rows = []

    def attend(*spans, multiprocessors=1, scratch_bytes=tiling.scratch_bytes, shape=lambda batch: batch):
        """Each span of the one context is a sequence of the batch. Returns the rows' positions and results."""
        kernels.attention.chip = kernels.attention.chip._replace(multiprocessors=multiprocessors)
        kernels.attention.tiling = replace(tiling, scratch_bytes=scratch_bytes)
        batch = shape(Batch.of([Chunk([0] * rows, first, blocks) for first, rows in spans], DEVICE))
        batch = kernels.plan_attention(cache, spec, batch)
        [plan] = batch.attention_plans.values()
        split_rows.append([int(launch.work.counts[1]) for launch in plan.launches])
        positions, rows = batch.positions.long(), sum(rows for _, rows in spans)
        return positions[:rows], kernels.attend(queries[positions], cache, spec, batch)[:rows]

    _, whole = attend((0, CONTEXT), scratch_bytes=0)
    assert whole.isfinite().all()
    last, segment = CONTEXT - 1, tiling.segment_keys
    steps = {
        "a decode alone": attend((last, 1), multiprocessors=4),
        "a padded batch of decodes and drafts": attend(
            (0, 1), (segment - 1, 1), (2 * segment - 2, 4), (last, 1), shape=lambda batch: padded(batch, 9, 7, 4096)
        ),
        "a chunk after a cache hit, beside a decode": attend((3 * segment - 9, 20), (segment, 1), multiprocessors=4),
        "drafts with little scratch memory": attend((last - 1, 2), scratch_bytes=4 * 3 * 4 * (HEAD_SIZE + 2)),
    }
    for name, (positions, results) in steps.items():
        assert torch.equal(results.view(torch.uint8), whole[positions].view(torch.uint8)), name
    assert not any(split_rows[0]) and all(split_rows[1] + split_rows[3]), "both ways of folding must have been tried"


def plan_for(spans, shape=lambda batch: batch, spec=LLAMA_8B):
    """An H100's plan for sequences with these first positions and rows, in a block table for 128k tokens."""
    kernels = CudaKernels(DEVICE, torch.bfloat16)
    kernels.attention.chip = H100
    batch = Batch.of([Chunk([0] * rows, first, [0] * 4096) for first, rows in spans], DEVICE)
    return kernels.attention.plan(kernels.new_cache(spec, 1, torch.bfloat16), spec, shape(batch))


def keys_of_programs(launch):
    items = launch.work.items[: launch.work.counts[0]].cpu()
    keys = items[:, 5] - items[:, 4]
    return [int(keys[program :: launch.programs].sum()) for program in range(launch.programs)]


@pytest.mark.parametrize(
    ("others", "shape"),
    [([], lambda batch: batch), ([], lambda batch: padded(batch, 512, 512, 4096)), ([(0, 400)], lambda batch: batch)],
    ids=["decode", "large graph", "mixed"],
)
def test_one_long_context_is_spread_over_the_card(others, shape):
    keys = keys_of_programs(plan_for([(299, 1)] * 32 + [(32767, 1), *others] + [(299, 1)] * 32, shape).launches[0])
    assert sum(keys) == 32768 + 64 * 300
    assert max(keys) == Tiling().segment_keys


def test_a_short_chunk_of_a_long_context_is_spread_too_and_a_whole_prompt_is_not_split():
    keys = keys_of_programs(plan_for([(32768 - 64, 64)]).launches[1])
    assert max(keys) * H100.multiprocessors <= sum(keys) * LLAMA_8B.num_kv_heads
    assert plan_for([(0, 2048)]).launches[1].work.counts.tolist() == [2048 // 32, 0]


def test_scratch_memory_is_bounded_and_parts_do_not_overlap():
    """Far more segments than it has room for, in so few tiles that an even share would split them all."""
    plan = plan_for([(2**17 - 4, 4)] * 20 + [(2**17 - 100, 100)] * 4 + [(5, 1)] * 32)
    assert plan.max_parts * 32 * (128 + 2) * 4 <= 128 << 20
    for launch in plan.launches:
        _, firsts, counts = launch.work.split_rows[: launch.work.counts[1]].T.tolist()
        assert [end - start for start, end in pairwise([*firsts, sum(counts)])] == counts
        assert 0 < sum(counts) <= plan.max_parts
    assert sum(keys_of_programs(plan.launches[0])) == 20 * 2**17 + 32 * 6


def test_many_long_contexts_fill_the_card_without_splitting():
    plan = plan_for([(2**17 - 1, 1)] * 512)
    assert plan.max_parts * 32 * (128 + 2) * 4 <= 128 << 20
    assert plan.launches[0].work.counts.tolist() == [512, 0]


def test_a_window_lists_only_its_own_keys():
    assert sum(keys_of_programs(plan_for([(100_000, 1)], spec=replace(LLAMA_8B, window=4096)).launches[0])) == 4096


def test_layers_that_are_alike_share_a_plan_and_the_batch_keeps_none():
    kernels, batch = CudaKernels(DEVICE, torch.float16), Batch.of([Chunk([0], 0, [0])], DEVICE)
    planned = batch
    for spec in (PLAIN, replace(PLAIN, window=8), replace(PLAIN, scale=1.0)):
        planned = kernels.plan_attention(kernels.new_cache(spec, 1, kernels.dtype), spec, planned)
    assert (len(planned.attention_plans), len(batch.attention_plans)) == (2, 0)


def test_a_chip_with_too_little_shared_memory_is_refused_by_name():
    with pytest.raises(FatalError, match=r"sm_75 GPU has 64 KB"):
        tiling_for(Chip(75, 64 << 10, 40))
