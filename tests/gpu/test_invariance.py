"""--batch-invariant with the Triton kernels.

The interpreter adds a dot's terms in order, so without a GPU these show the tiling, the masks and the order of folds.
Only a GPU shows that the tensor cores agree from one tile to another.
"""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from phalanx.internal.errors import FatalError
from phalanx_shard.kernels.cuda import linear, rowwise
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.kernels.reference import ReferenceKernels
from phalanx_shard.loader import loading
from phalanx_shard.quantization.rounding import quantize_int8
from tests.support import in_process
from tests.support.marks import breadth
from tests.support.pretend_gpu import PretendGpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

HAS_GPU = torch.cuda.is_available()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if HAS_GPU else CPU
REFERENCE = ReferenceKernels(CPU, torch.float32)
OUTPUTS, DEPTH = (1100, 4096) if HAS_GPU else (20, 150)
DTYPES = [torch.bfloat16, breadth(torch.float16), breadth(torch.float32)]
ROWS = (1, 16, 17, 129, 1030)

LLAMA = {"model_type": "llama", "vocab_size": 301, "hidden_size": 48, "intermediate_size": 80, "head_dim": 16}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 32}
USUAL = {"device": "cuda", "batch_invariant": True, "max_batch_total_tokens": 1024, "shard_threads": 1}
USUAL |= {} if HAS_GPU else {"max_batch_size": 2, "max_batch_prefill_tokens": 2, "cuda_graphs": [2]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operands(kernels, rows, outputs, quantized):
    """The first terms are large and cancel the last, so that another order of sums shows even in 16 bits."""
    x, weight = torch.randn(rows, DEPTH), torch.randn(outputs, DEPTH) / DEPTH**0.5
    x[:, :8] *= 1000
    x[:, -8:], weight[:, -8:] = -x[:, :8], weight[:, :8]
    weight = weight.to(kernels.dtype)
    return x.to(DEVICE, kernels.dtype), *(quantize_int8(weight) if quantized else (weight, None))


def test_the_rows_here_reach_every_tile():
    assert {linear.tile_for(rows, 2, True) for rows in ROWS} == set(linear.TILES["batch-invariant"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("quantized", [False, True])
def test_a_products_rows_have_the_same_bits_in_every_tile(dtype, quantized):
    kernels = CudaKernels(DEVICE, dtype, batch_invariant=True)
    x, weight, scales = operands(kernels, ROWS[-1], OUTPUTS, quantized)
    bias = torch.randn(OUTPUTS).to(dtype)
    packed = kernels.pack(weight, bias, scales)
    whole = kernels.linear(x, packed)
    expected = REFERENCE.linear(x.float().cpu(), REFERENCE.pack(weight, bias, scales))
    assert_close(whole.float().cpu(), expected, atol=0.03, rtol=0.03)
    for rows in ROWS[:-1]:
        assert torch.equal(kernels.linear(x[-rows:], packed), whole[-rows:])


def test_a_product_of_more_than_one_band_of_rows(monkeypatch):
    monkeypatch.setitem(linear.TILES, "batch-invariant", (linear.Tile(999, 16, 64, 64, 4, 2),))
    kernels, x, weight = CudaKernels(DEVICE, torch.float16, True), torch.randn(150, 16), torch.randn(70, 16)
    actual = kernels.linear(x.to(DEVICE).half(), kernels.pack(weight, None))
    assert_close(actual.float().cpu(), x @ weight.T, atol=0.03, rtol=0.01)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("quantized", [False, breadth(True)])
def test_a_grouped_products_rows_have_the_same_bits_in_every_tile(dtype, quantized):
    kernels = CudaKernels(DEVICE, dtype, batch_invariant=True)
    x, weight, scales = operands(kernels, 2 * ROWS[-1], 2 * OUTPUTS, quantized)
    packed, groups = kernels.pack(weight, None, scales), torch.randint(2, (len(x),), dtype=torch.int32).to(DEVICE)
    *parts, whole = (
        kernels.grouped_linear(x[-2 * rows :], packed, kernels.group_rows(groups[-2 * rows :], 2)) for rows in ROWS
    )
    assert all(torch.equal(part, whole[-len(part) :]) for part in parts)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_all_reduces_parts_are_added_in_order_and_rounded_once(dtype):
    parts = torch.randn(5, 1040).to(dtype)
    parts[1], parts[3] = 3e4, -3e4
    assert torch.equal(rowwise.add_in_order(parts.to(DEVICE)).cpu(), sum(parts.float()).to(dtype))


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(config=LLAMA, **settings):
        if not HAS_GPU:
            monkeypatch.setattr(loading, "Gpu", PretendGpu)
        return in_process.load(in_process.write_checkpoint(tmp_path, config, torch.bfloat16), **USUAL | settings)

    return start


@pytest.mark.parametrize(
    ("config", "settings"),
    [breadth(LLAMA, {}), breadth(LLAMA, {"quantize": "int8"}), breadth(MIXTRAL, {})],
    ids=["llama", "int8", "mixtral"],
)
def test_a_shard_keeps_its_promise(start, config, settings):
    assert_keeps_its_promise(start(config, **settings))


def assert_keeps_its_promise(shard):
    assert (shard.info.batch_invariant, shard.info.fallbacks) == (True, [])

    def answer(others):
        streams, sampling = in_process.Streams(shard), {"temperature": 0.9, "top_p": 0.9, "seed": 1}
        results = [streams.prefill([*others, [5, 6]], 3, **sampling), streams.decode(), streams.decode()]
        return [(result.token_ids[-1:], result.logprobs[-1:]) for result in results]  # empty on the other ranks

    assert answer([]) == answer([[9]])


@pytest.mark.models
def test_a_product_that_depends_on_its_rows_stops_the_start(start, monkeypatch):
    right = CudaKernels.linear
    monkeypatch.setattr(CudaKernels, "linear", lambda *each: right(*each) * (1.005 if len(each[1]) == 1 else 1))
    with pytest.raises(FatalError, match="--batch-invariant allows no fallback: linear of 1 rows, alone and among"):
        start()


@pytest.mark.models
@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 3, reason="needs three GPUs, or none")
def test_three_ranks_keep_the_promise(tmp_path):
    in_process.write_checkpoint(tmp_path, LLAMA | {"num_attention_heads": 3, "intermediate_size": 256}, torch.bfloat16)
    prepare = "" if HAS_GPU else "from tests.support import triton_interpreter; triton_interpreter.switch_on(); "
    script = f"{prepare}from tests.gpu.test_invariance import run_rank; run_rank()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": "ignore::RuntimeWarning"}
    ranks = [subprocess.Popen([sys.executable, "-c", script, tmp_path, rank], env=environment) for rank in "012"]
    try:
        assert [rank.wait(280) for rank in ranks] == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def run_rank():
    if not HAS_GPU:
        loading.Gpu = PretendGpu
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    shard = in_process.load(directory, directory / "rendezvous", **USUAL, num_shard=3, rank=rank)
    assert_keeps_its_promise(shard)
    del shard  # NCCL does not shut down while a graph holds its collectives
    gc.collect()
    torch.distributed.destroy_process_group()
