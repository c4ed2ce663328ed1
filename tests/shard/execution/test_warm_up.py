"""A GPU shard's start and its padded steps, on a CPU. The tuned CPU kernels stand in, since their bits never vary."""

import pytest
import torch

from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import NULL_BLOCK, RESERVED_BLOCKS, blocks_for
from phalanx_router.engine.limits import check_step_limits
from phalanx_router.options import LanguageModelOptions
from phalanx_shard.execution.batch import NO_ADAPTER, Chunk
from phalanx_shard.execution.cuda_graphs import FixedInputs, default_sizes
from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.execution.warm_up import MARGIN_BYTES
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.loader import loading
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform.backends import Platform
from phalanx_shard.platform.resources import Cores
from tests.support import in_process
from tests.support.options import options
from tests.support.pretend_gpu import PretendGpu
from tests.support.scenario import play


@pytest.fixture
def start(monkeypatch, tiny_llama):
    monkeypatch.setattr(loading, "Gpu", PretendGpu)
    monkeypatch.setattr(Platform, "tuned_kernels", lambda platform: CpuKernels(Cores(1)))
    monkeypatch.setattr(CpuKernels, "compile", lambda kernels, forward: forward)  # as on a GPU
    usual = {"device": "cuda", "max_batch_size": 3, "max_batch_prefill_tokens": 40, "max_batch_total_tokens": 512}
    return lambda **settings: in_process.load(tiny_llama, **usual | {"shard_threads": 1} | settings)


def test_padded_steps_give_the_bits_of_plain_ones(start, monkeypatch):
    shard, replayed = start(cuda_graphs=[2, 8]), []
    fill = FixedInputs.fill
    monkeypatch.setattr(FixedInputs, "fill", lambda *arguments: (replayed.append(arguments[-1]), fill(*arguments)))
    assert play(shard, decodes=12) == play(start(cuda_graphs=[]), decodes=12)
    assert replayed == [2, 8, *[8] * 12]  # all steps but the two with long prompts


def test_padded_steps_keep_each_rows_adapter_and_experts(start, tiny_adapters, tiny_mixtral):
    for settings in ({"adapters": list(tiny_adapters.items())}, {"model_path": tiny_mixtral}):
        shard = start(cuda_graphs=[2, 8], kernels="tuned", **settings)
        assert play(shard) == play(start(cuda_graphs=[], **settings)) != play(start())


def test_rows_that_an_earlier_step_used_are_aimed_at_the_null_block_again():
    inputs = FixedInputs(4, 2, torch.device("cpu"))
    batch = inputs.batch(4)
    inputs.fill([Chunk([5, 6, 7, 8], 40, [9, 4], adapter=0)], 4)
    inputs.fill([Chunk([3], 33, [7, 8])], 4)
    assert (batch.token_ids.tolist(), batch.positions.tolist()) == ([3, 0, 0, 0], [33, 0, 0, 0])
    assert batch.block_table[:, 0].tolist() == [7, *[NULL_BLOCK] * 3]
    assert batch.adapter_of_row.tolist() == [NO_ADAPTER] * 4


def test_default_sizes_reach_the_largest_decode_step(start):
    assert list(start(speculate=2).info.cuda_graphs) == [1, 2, 4, 8, 9]
    assert (default_sizes(1), default_sizes(256)[-2:], default_sizes(9000)[-1]) == ([1], [240, 256], 512)


def test_the_cache_gets_what_the_worst_step_leaves(start, monkeypatch):
    step, shapes = ModelRunner.step, []

    def hungry_step(runner, command):
        result = step(runner, command)
        shapes.append((sum(command.token_counts), len(result.token_ids), runner.graphs is not None))
        assert result.finite and not result.errors
        monkeypatch.setattr(PretendGpu, "taken_bytes", max(shapes)[0] << 20)
        return result

    monkeypatch.setattr(ModelRunner, "step", hungry_step)
    shard = start(max_batch_total_tokens=None, speculate=4, cuda_memory_fraction=0.55)
    assert max(shapes) == (3 + 40, 3 * 5, True)  # rows, those of them with logits, and whether graphs held memory
    cache_bytes = sum(part.nbytes for block in shard.model.blocks for part in block.attention.cache)
    assert cache_bytes == pytest.approx(0.55 * PretendGpu.total_bytes - (43 << 20) - MARGIN_BYTES, rel=0.01)
    assert len(shard.model.blocks[0].attention.cache.keys) == shard.info.num_blocks


def test_the_cache_holds_the_tokens_that_were_asked_for_however_kernels_lay_them_out(start, monkeypatch):
    new_cache = CpuKernels.new_cache
    monkeypatch.setattr(
        CpuKernels, "new_cache", lambda kernels, spec, count, dtype: new_cache(kernels, spec, 3 * count, dtype)
    )
    assert start().info.num_blocks == RESERVED_BLOCKS + blocks_for(512)


def test_a_model_that_cannot_fit_is_told_its_bytes_and_the_flags_that_help(start, monkeypatch):
    with pytest.raises(FatalError, match=r"[\d,]+ of weights.*--quantize int8, or raise --cuda-memory-fraction$"):
        start(cuda_memory_fraction=1e-5)
    monkeypatch.setattr(PretendGpu, "taken_bytes", 3 << 30)
    with pytest.raises(FatalError, match=r"needs about 4,29\d,\d+,\d+ bytes.*lower --max-batch-prefill-tokens"):
        start()
    monkeypatch.setattr(ModelRunner, "step", failing_with(torch.OutOfMemoryError))
    with pytest.raises(FatalError, match=r"ran out of memory.*--cuda-graphs 0"):
        start()


def test_the_memory_estimate_of_llama_3_is_its_published_size(tmp_path):
    (tmp_path / "config.json").write_text(str(in_process.LLAMA_3_8B).replace("'", '"'))
    values = {"model_path": tmp_path, "num_shard": 1, "device": "cuda", "shard_uds_path": "unused"}
    whole, half = (
        MemoryEstimate.of(ModelConfig(tmp_path), options(ShardOptions, **values | {"num_shard": count}), torch.bfloat16)
        for count in (1, 2)
    )
    assert whole.weight_bytes == 2 * half.weight_bytes == pytest.approx(2 * 8.03e9, rel=1e-3)
    assert whole.cache_bytes == 4 * 32 * 131072  # four blocks, at 128 KiB a token


def test_a_router_may_not_plan_larger_steps_than_were_sized_for(start):
    sized_for = start().info.sized_for
    values = {"max_batch_size": 3}
    check_step_limits(options(LanguageModelOptions, **values, max_batch_prefill_tokens=40), sized_for)
    with pytest.raises(FatalError, match="--max-batch-prefill-tokens 8192, but the shards have kept memory for 40"):
        check_step_limits(options(LanguageModelOptions, **values), sized_for)


def failing_with(kind):
    def fail(*arguments):
        raise kind("injected")

    return fail


def stale_capture(gpu, runs):
    return [lambda result=run().clone(): result for run in runs]  # noqa: B008


@pytest.mark.parametrize("capture", [stale_capture, failing_with(RuntimeError)], ids=["stale", "error"])
def test_bad_graphs_give_way_to_plain_steps(start, monkeypatch, caplog, capture):
    expected = play(start())
    monkeypatch.setattr(PretendGpu, "capture", capture)
    shard = start()
    assert (shard.info.fallbacks, shard.info.cuda_graphs, shard.info.kernels) == (["graphs"], [], "tuned")
    assert "FALLING BACK to steps without graphs" in caplog.text
    assert play(shard) == expected
    with pytest.raises(FatalError, match="the graphs failed the self-check on shard 0, and --kernels tuned"):
        start(kernels="tuned")


def test_kernels_that_cannot_be_loaded_give_way_unless_the_gpu_has_faulted(start, monkeypatch):
    monkeypatch.setattr(Platform, "tuned_kernels", failing_with(ImportError))
    info = start().info
    assert (info.fallbacks, info.cuda_graphs, info.kernels) == (["kernels"], [], "reference")
    monkeypatch.setattr(PretendGpu, "synchronize", failing_with(RuntimeError))
    with pytest.raises(FatalError, match=r"the GPU faulted.*--kernels reference"):
        start()
