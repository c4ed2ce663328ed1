"""A GPU shard's start and its padded steps, on a CPU. The tuned CPU kernels stand in, since their bits never vary."""

import weakref
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FallbackError, FatalError
from phalanx.internal.protocol import NULL_BLOCK, RESERVED_BLOCKS, blocks_for
from phalanx_router.engine.limits import check_step_limits
from phalanx_router.options import LanguageModelOptions
from phalanx_shard.execution import transfers
from phalanx_shard.execution.batch import NO_ADAPTER
from phalanx_shard.execution.cuda_graphs import StepGraphs, default_sizes, mixed_sizes
from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.execution.transfers import Readback
from phalanx_shard.execution.warm_up import MARGIN_BYTES
from phalanx_shard.kernels.cpu.backend import CpuKernels
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform.backends import Platform
from tests.support import in_process, pretend_gpu
from tests.support.options import options
from tests.support.pretend_gpu import PretendGpu
from tests.support.scenario import play


@pytest.fixture
def start(monkeypatch, tiny_llama):
    pretend_gpu.install(monkeypatch.setattr)
    usual = {"device": "cuda", "max_batch_size": 3, "max_batch_prefill_tokens": 40, "max_batch_total_tokens": 512}
    return lambda **settings: in_process.load(tiny_llama, **usual | {"shard_threads": 1} | settings)


@pytest.mark.parametrize(
    ("cuda_graphs", "expected"),
    [
        ([2, 8], [(2, 1), (8, 1), *[(8, 1)] * 12]),  # all steps but the two with long prompts
        ([2, 8, 40], [(32, 32), (2, 1), (8, 1), (32, 32), *[(8, 1)] * 12]),
    ],
)
def test_padded_steps_give_the_bits_of_plain_ones(start, monkeypatch, cuda_graphs, expected):
    shard, replayed, replay = start(cuda_graphs=cuda_graphs), [], StepGraphs.replay

    def noted_replay(graphs, work, shape):
        replayed.append((shape.rows, shape.max_query_tokens))
        return replay(graphs, work, shape)

    monkeypatch.setattr(StepGraphs, "replay", noted_replay)
    results = play(shard, decodes=12)
    assert replayed == expected
    assert results == play(start(cuda_graphs=[]), decodes=12)


def test_padded_steps_keep_each_rows_adapter_and_experts(start, tiny_adapters, tiny_mixtral):
    for settings in ({"adapters": list(tiny_adapters.items())}, {"model_path": tiny_mixtral}):
        shard = start(cuda_graphs=[2, 8, 40], kernels="tuned", **settings)
        assert play(shard) == play(start(cuda_graphs=[], **settings)) != play(start())


def test_rows_that_an_earlier_step_used_are_aimed_at_the_null_block_again(start, monkeypatch, tiny_adapters):
    shard, batches = start(cuda_graphs=[4], adapters=list(tiny_adapters.items())), []
    state, streams = shard.runner.device_state, in_process.Streams(shard)
    build = state.batch
    monkeypatch.setattr(state, "batch", lambda *arguments: batches.append(build(*arguments)) or batches[-1])
    [token_id] = streams.prefill([[5, 6, 7, 8]], 2, adapter=1).token_ids
    streams.decode()
    batch = batches[-1]
    assert (batch.token_ids.tolist(), batch.positions.tolist()) == ([token_id, 0, 0, 0], [4, 0, 0, 0])
    assert batch.block_table[:, 0].tolist() == [RESERVED_BLOCKS, *[NULL_BLOCK] * 3]
    assert batch.adapter_of_row.tolist() == [0, *[NO_ADAPTER] * 3]


def test_every_step_has_a_graph_that_pads_it_little():
    sizes = mixed_sizes(8448)
    assert (sizes[0], sizes[-1], mixed_sizes(16)) == (32, 8448, [])
    assert all(0 < larger - size <= max(32, min(size / 8, 256)) for size, larger in pairwise(sizes))


def test_all_graphs_put_their_results_in_one_buffer(start, monkeypatch):
    results, capture = [], PretendGpu.capture

    def noted_capture(gpu, runs):
        results[:] = [run() for run in runs]
        return capture(gpu, runs)

    monkeypatch.setattr(PretendGpu, "capture", noted_capture)
    start(cuda_graphs=[2, 8, 40])
    assert [len(result) for result in results] == [40, 40, 32, 8, 2]
    assert len({result.data_ptr() for result in results}) == 1


def test_no_graph_outlives_the_next_capture_and_the_worst_step_runs_under_the_cap(start, monkeypatch):
    """Destroying a graph frees the cuBLAS workspace of all that share its stream."""
    events, replays, capture, step = [], [], PretendGpu.capture, ModelRunner.step

    def noted_capture(gpu, runs):
        assert not any(replay() for replay in replays)
        events.append("capture")
        replays.extend(map(weakref.ref, captured := capture(gpu, runs)))
        return captured

    def noted_step(runner, command):
        events.append((sum(command.token_counts), runner.graphs is not None))
        return step(runner, command)

    monkeypatch.setattr(PretendGpu, "capture", noted_capture)
    monkeypatch.setattr(PretendGpu, "cap_allocator", lambda _: events.append("cap"))
    monkeypatch.setattr(ModelRunner, "step", noted_step)
    assert not start().info.fallbacks
    assert events.count("capture") == 2
    assert events[-3:] == ["cap", (3 + 40, True), (3, True)]


def test_results_that_a_later_launch_disturbs_give_way_to_serial_steps(start, monkeypatch):
    assert start().runner.overlaps_steps
    read, newest = Readback.__init__, {}

    def into_one_buffer(readback, tensors):
        read(readback, tensors)
        for index, array in enumerate(readback.wait()):
            shared = readback.wait()[index] = newest.setdefault((index, array.shape, array.dtype), array)
            shared[:] = array

    monkeypatch.setattr(Readback, "__init__", into_one_buffer)
    shard = start()
    assert (shard.info.fallbacks, shard.runner.overlaps_steps) == (["overlap"], False)


def test_a_new_router_gets_no_answer_while_the_last_ones_step_is_stuck_on_the_device(start, monkeypatch):
    shard = start()
    in_process.Streams(shard).prefill([[5, 6]], 2)
    monkeypatch.setattr(transfers, "mark_stream", lambda _: Mock(side_effect=TimeoutError))
    shard.runner.launch(pb.Step(admissions=[1], token_counts=[1]))
    with pytest.raises(TimeoutError):
        shard.runner.open(pb.Open())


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


def test_bad_graphs_give_way_to_plain_steps(start, monkeypatch, caplog):
    expected = play(start())
    monkeypatch.setattr(PretendGpu, "capture", stale_capture)
    shard = start()
    assert (shard.info.fallbacks, shard.info.cuda_graphs, shard.info.kernels) == (["graphs"], [], "tuned")
    assert "FALLING BACK to steps without graphs" in caplog.text
    assert play(shard) == expected
    with pytest.raises(FatalError, match="the graphs failed the self-check on shard 0, and --kernels tuned"):
        start(kernels="tuned")


def test_graphs_that_only_round_differently_are_given_up_for_batch_invariance(start, monkeypatch):
    capture = PretendGpu.capture
    monkeypatch.setattr(
        PretendGpu, "capture", lambda gpu, runs: capture(gpu, [lambda run=run: run() * 1.001 for run in runs])
    )
    assert start().info.fallbacks == []
    assert start(batch_invariant=True).info.fallbacks == ["graphs"]


def test_a_failed_capture_asks_for_a_new_process_without_graphs(start, monkeypatch):
    expected = play(start())
    monkeypatch.setattr(PretendGpu, "capture", failing_with(RuntimeError))
    with pytest.raises(FallbackError) as raised:
        start()
    shard = start(failed_parts=[raised.value.part])
    assert (shard.info.fallbacks, shard.info.cuda_graphs, shard.info.kernels) == (["graphs"], [], "tuned")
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
