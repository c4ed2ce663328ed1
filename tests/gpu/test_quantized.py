"""The Triton products and embedding with every quantized layout, against the reference on the CPU in float32."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from phalanx_shard.kernels.cuda import linear
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader.dummy_weights import quantized_noise
from phalanx_shard.quantization.matrix import stack
from tests.support.layouts import LAYOUTS
from tests.support.triton_interpreter import bounds_checked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

HAS_GPU = torch.cuda.is_available()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if HAS_GPU else CPU
REFERENCE = ReferenceKernels(CPU, torch.float32)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
ROWS = (1, 17, 129, 1030)


@pytest.fixture(autouse=True)
def seeded_and_bounds_checked():
    torch.manual_seed(0)
    with bounds_checked():
        yield


def kernels_for(dtype=torch.bfloat16, batch_invariant=False, unpacks_fp8=False):
    kernels = CudaKernels(DEVICE, dtype, batch_invariant)
    if unpacks_fp8:
        kernels.chip = kernels.chip._replace(capability=80)
    return kernels


def rows_of(kernels, rows, width):
    """A column slice with NaN on both sides. Rounding these to FP8 by row loses nothing, so the bounds can be tight."""
    x = (100 * torch.randn(rows, width)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    x[:, 3] = 448
    x *= 2.0 ** torch.randint(-9, -5, (rows, 1))
    return torch.nn.functional.pad(x.to(DEVICE, kernels.dtype), (16, 16), value=math.nan)[:, 16:-16]


def assert_matches(actual, expected):
    errors = (actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert actual.shape == expected.shape and errors.max() < TOLERANCES[actual.dtype]


def check_linear(kernels, matrix, rows):
    x, bias = rows_of(kernels, rows, matrix.in_features), torch.randn(len(matrix)).to(kernels.dtype)
    actual = kernels.linear(x, kernels.pack_quantized(matrix, bias))
    assert_matches(actual, REFERENCE.linear(x.float().cpu(), REFERENCE.pack_quantized(matrix, bias)))


def check_embed(kernels, matrix, scales=None):
    """Unpacking is exact, so these are the reference's bits."""
    ids = torch.tensor([0, 10, 13, 9 + len(matrix), 10 + len(matrix), 2**31 - 1], dtype=torch.int32)
    ours = replace(kernels.pack_quantized(matrix, None), scales=None if scales is None else scales.to(DEVICE))
    expected = REFERENCE.embed(ids, replace(REFERENCE.pack(matrix.dequantize(), None), scales=scales), 10)
    assert torch.equal(
        REFERENCE.embed(ids, replace(REFERENCE.pack_quantized(matrix, None), scales=scales), 10), expected
    )
    actual = kernels.embed(ids.to(DEVICE), ours, 10).cpu()
    # But for an offset, which is added to the product before that is rounded.
    tolerance = torch.finfo(kernels.dtype).eps if matrix.layout.has_offsets else 0
    assert_close(actual, expected.to(kernels.dtype), rtol=tolerance, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_is_held_at_its_own_size_and_unpacks_exactly(layout):
    kernels, matrix = kernels_for(torch.float32), quantized_noise(layout, 21, 1280)
    packed = kernels.pack_quantized(matrix, None)
    assert sum(part.nbytes for part in packed.extras.arrays[2:] if part is not None) == 21 * layout.row_bytes(1280)
    assert REFERENCE.pack_quantized(matrix, None).data.nbytes == 21 * 1280 * layout.bits // 8  # the fallback's
    check_embed(kernels, matrix)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_linear(layout):
    """Two segments, of which the last ends inside a turn where the groups allow that."""
    check_linear(kernels_for(), quantized_noise(layout, 70, 512 + max(layout.group_size, 96)), rows=3)


@pytest.mark.parametrize("name", ["GPTQ", "Q3_K", "MXFP4", "FP8 blocks"])
@pytest.mark.parametrize(("dtype", "rows"), [(torch.float16, 130), (torch.float32, 2)], ids=str)
def test_linear_in_other_types(name, dtype, rows):
    check_linear(kernels_for(dtype), quantized_noise(LAYOUTS[name], 33, 256), rows)


@pytest.mark.parametrize("name", ["FP8", "FP8 blocks"])
def test_fp8_on_a_chip_without_it(name):
    check_linear(kernels_for(unpacks_fp8=True), quantized_noise(LAYOUTS[name], 33, 640), rows=2)


@pytest.mark.parametrize("name", ["GPTQ", "W8A8", "FP8 blocks"])
def test_a_shards_part_of_reordered_or_padded_inputs(name):
    whole = quantized_noise(LAYOUTS[name], 33, 384, is_reordered=name == "GPTQ")
    kernels, matrix = kernels_for(), whole.take_inputs(range(45, 300))
    assert matrix.depth > matrix.in_features
    check_linear(kernels, matrix, rows=2)
    check_embed(kernels, matrix, scales=torch.rand(33))


@pytest.mark.parametrize(
    ("name", "is_reordered", "adds"),
    [
        ("Q4_K", False, True),
        ("MXFP4", False, False),
        ("GPTQ", True, False),
        ("FP8", False, False),
        ("FP8 blocks", True, True),
    ],
)
def test_grouped_linear(name, is_reordered, adds):
    kernels, matrix = kernels_for(), stack([quantized_noise(LAYOUTS[name], 37, 256, i, is_reordered) for i in range(3)])
    x, groups = rows_of(kernels, 4, 256), torch.tensor([2, 0, 1, 2, -1 if adds else 0, 0, 2, 1], dtype=torch.int32)
    onto = torch.randn(8, 37).to(kernels.dtype) if adds else None
    theirs = REFERENCE.pack_quantized(matrix, None), REFERENCE.group_rows(groups, 3), onto.float() if adds else None
    ours = (
        kernels.pack_quantized(matrix, None),
        kernels.group_rows(groups.to(DEVICE), 3),
        onto.to(DEVICE) if adds else None,
    )
    assert_matches(kernels.grouped_linear(x, *ours), REFERENCE.grouped_linear(x.float().cpu(), *theirs))


def test_each_row_is_rounded_to_fp8_by_its_own_scale():
    kernels, matrix = kernels_for(), quantized_noise(LAYOUTS["FP8"], 64, 256)
    x = (torch.randn(5, 256) * torch.tensor([[1e-6], [1e6], [0], [1], [1]])).to(kernels.dtype)
    x[3, 7], x[4, 9] = math.nan, math.inf
    actual = kernels.linear(x.to(DEVICE), kernels.pack_quantized(matrix, None)).float().cpu()
    expected = x[:2].float() @ matrix.dequantize().T
    assert ((actual[:2] - expected).norm(dim=1) < 0.04 * expected.norm(dim=1)).all()
    assert not actual[2].any() and not actual[3:].isfinite().any()


def cancelling(kernels, layout, rows, outputs):
    """The first terms are large and cancel the last, so that another order of sums shows even in 16 bits."""
    depth, size = 4096 if HAS_GPU else 768, layout.group_size or 32
    matrix, x = quantized_noise(layout, outputs, depth), torch.randn(rows, depth)

    def ending_as_it_starts(part):
        count = max(part.shape[1] * size // depth, 1)
        return torch.cat([part[:, :-count], part[:, :count]], dim=1)

    x[:, :8] *= 3000
    x[:, -size : 8 - size] = -x[:, :8]
    matrix = matrix.map_rows(ending_as_it_starts)
    return x.to(DEVICE, kernels.dtype), matrix


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_row_has_the_same_bits_in_every_tile(name):
    """The tiles are the same code for all layouts, so only a few are run in the largest."""
    kernels, counts = kernels_for(batch_invariant=True), ROWS if name in ("GPTQ", "Q6_K", "FP8 blocks") else (1, 129)
    x, matrix = cancelling(kernels, LAYOUTS[name], counts[-1], 1100 if HAS_GPU else 20)
    packed = kernels.pack_quantized(matrix, torch.randn(len(matrix)))
    assert linear.segment_for(packed, kernels.chip.multiprocessors) < packed.depth
    assert len({linear.tile_for(rows, 2, True, packed) for rows in ROWS}) == len(linear.TILES["quantized, two sums"])
    *parts, whole = (kernels.linear(x[-rows:], packed) for rows in counts)
    assert all(torch.equal(part, whole[-len(part) :]) for part in parts)


@pytest.mark.parametrize("name", ["GPTQ", "FP8 blocks"])
def test_a_grouped_row_has_the_same_bits_alone(name):
    kernels = kernels_for(batch_invariant=True)
    x, matrix = cancelling(kernels, LAYOUTS[name], 260, 40)
    packed, groups = kernels.pack_quantized(matrix, None), torch.randint(2, (260,), dtype=torch.int32).to(DEVICE)
    *parts, whole = (
        kernels.grouped_linear(x[-rows:], packed, kernels.group_rows(groups[-rows:], 2)) for rows in (1, 40, 260)
    )
    assert all(torch.equal(part, whole[-len(part) :]) for part in parts)


@pytest.mark.parametrize("name", ["GPTQ", "Q4_K", "FP8"])
def test_every_tile_without_batch_invariance(name):
    matrix = quantized_noise(LAYOUTS[name], *(6144, 4096) if HAS_GPU else (40, 256))
    for rows in ROWS:
        check_linear(kernels_for(), matrix, rows)
