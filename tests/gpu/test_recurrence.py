"""The Triton kernels of recurrent layers, in the shapes that eager steps and both kinds of CUDA graph give them."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.interface import DeltaSpec
from phalanx_shard.kernels.reference import ReferenceKernels
from tests.support.triton_attention import padded
from tests.support.triton_interpreter import bounds_checked

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = pytest.mark.skipif(DEVICE.type != "cuda", reason="too large for the interpreter")
LENGTHS, TABLES = (37, 3), ([2, 1], [3])


def row_by_row(batch):
    """As a decode graph has it: every row is a sequence, and one row is padding."""
    batch = padded(batch, len(batch.positions) + 1, len(batch.block_table) + 1, 2)
    rows = torch.arange(len(batch.positions) + 1, dtype=torch.int32, device=DEVICE)
    tables = batch.block_tables[:, batch.sequence_of_row]
    return replace(batch, sequence_of_row=rows[:-1], first_rows=rows, block_tables=tables, max_query_tokens=1)


def run(kernels, spec, filters, inputs, chunk_size, present=lambda batch: batch):
    channels = filters.shape[1]
    shapes = (len(filters) - 1, channels), (spec.num_value_heads, spec.key_size, spec.value_size)
    earlier, memories = (torch.full((4, *shape), torch.nan, device=DEVICE) for shape in shapes)
    outputs = [[] for _ in inputs]
    for first in range(0, max(LENGTHS), chunk_size):
        parts = {index: x[first : first + chunk_size] for index, x in enumerate(inputs) if len(x) > first}
        batch = present(Batch.of([Chunk([0] * len(x), first, TABLES[index]) for index, x in parts.items()], DEVICE))
        x = torch.cat(list(parts.values()))
        rows, x = len(x), torch.nn.functional.pad(x, (0, 0, 0, len(batch.positions) - len(x)), value=torch.nan)
        with bounds_checked():
            qkv = kernels.convolve(x[:, :channels], filters, earlier, batch)
            y = kernels.delta_rule(qkv, x[:, channels:], spec, memories, batch)[:rows]
        for index, own in zip(parts, y.split([len(x) for x in parts.values()]), strict=True):
            outputs[index].append(own)
    assert earlier[0].isnan().all() and memories[0].isnan().all()
    return torch.cat([rows for output in outputs for rows in output]), earlier[1:], memories[1:]


@pytest.mark.parametrize(
    ("dtype", "key_heads", "key_size", "value_size", "taps"),
    [
        (torch.float32, 2, 6, 9, 3),
        (torch.float16, 1, 8, 4, 4),
        pytest.param(torch.bfloat16, 16, 128, 128, 4, marks=ON_GPU),
    ],
    ids=str,
)
def test_it_matches_the_reference_and_keeps_its_bits(dtype, key_heads, key_size, value_size, taps):
    def random(*shape):
        return torch.randn(shape).to(DEVICE)

    heads, tuned = 2 * key_heads, CudaKernels(DEVICE, dtype)
    decay = torch.stack([-0.2 * random(heads).abs(), random(heads)])
    spec = DeltaSpec(key_heads, key_size, value_size, decay, random(value_size), 1e-6)
    filters = random(taps, 2 * key_heads * key_size + heads * value_size)
    inputs = [random(length, filters.shape[1] + heads * (value_size + 2)).to(dtype) for length in LENGTHS]
    whole = run(tuned, spec, filters, inputs, 64)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert_close(whole, run(ReferenceKernels(DEVICE, dtype), spec, filters, inputs, 64), atol=tolerance, rtol=tolerance)
    for size, present in ((2, row_by_row), (11, lambda batch: padded(batch, 16, 4, 3))):
        assert_close(run(tuned, spec, filters, inputs, size, present), whole, atol=0, rtol=0)
