"""Steps with the GPU's kernels on the meta device, which has shapes and no numbers, so a host read cannot hide."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.cache_groups import whole_table
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.execution.device_state import BatchShape, DeviceState
from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.execution.transfers import Readback
from phalanx_shard.kernels.cuda.backend import CudaKernels
from phalanx_shard.loader.building import build_model
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.dummy_weights import DummyWeights
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.lora.adapter import Adapter
from tests.support import checkpoints
from tests.support.families import NEWER_CASES, write_case

META = torch.device("meta")


class Watch(TorchDispatchMode):
    """Counts what a GPU would be asked to do. Reading a meta tensor raises, except by a copy, which gives zeros."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_copy = operator.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to)
        if is_copy and args[0].is_meta and torch.device("cpu") in [*args[1:], *kwargs.values()]:
            self.counts["read back"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = operator(*args, **kwargs)
        devices = devices_in(args, kwargs, result)
        if devices == {"cpu", "meta"}:
            is_copy |= operator is torch.ops.aten.copy_.default and args[0].is_meta
            assert is_copy and any(value is True for value in [*args, *kwargs.values()]), f"{operator} would wait"
            self.counts["upload"] += 1
        else:
            self.counts["launch" if "meta" in devices else "host"] += 1
        return result


def devices_in(*values):
    return {leaf.device.type for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


@pytest.fixture
def build(monkeypatch):
    def launch(kernel, *args, **kwargs):
        assert devices_in(args, kwargs) == {"meta"}, f"{kernel} got a tensor on the host"

    def build(directory, quantized=None, adapters=()):
        kernels, dtype = CudaKernels(META, torch.bfloat16), torch.bfloat16
        model = build_model(
            WeightLoader(
                ModelConfig(directory), DummyWeights(dtype), kernels, ProcessGroup(), dtype, quantized, adapters
            )
        )
        model.cache.allocate(64, dtype)
        return model, kernels

    monkeypatch.setattr(JITFunction, "run", launch)
    return build


@pytest.mark.parametrize(("write", "quantized"), [(checkpoints.write_llama, "int8"), (checkpoints.write_gpt2, None)])
def test_a_forward_pass_never_touches_the_host(build, tmp_path, write, quantized):
    assert_only_launches(build(write(tmp_path), quantized)[0])


def test_nor_does_one_with_experts_or_adapters(build, tiny_mixtral, tiny_llama, tiny_adapters):
    assert_only_launches(build(tiny_mixtral)[0])
    assert_only_launches(build(tiny_llama, adapters=[Adapter(*each) for each in tiny_adapters.items()])[0])


@pytest.mark.parametrize("case", NEWER_CASES)
def test_nor_does_one_of_a_newer_family(build, tmp_path, case):
    assert_only_launches(build(write_case(tmp_path, case))[0])


def assert_only_launches(model):
    groups = model.cache.groups
    chunks = [Chunk([1] * 70, 0, whole_table(groups, [3, 4, 5]), adapter=1), Chunk([2], 9, whole_table(groups, [6]))]
    mixed = Batch.of(chunks, META, len(groups))
    state, shapes = DeviceState(META, len(groups)), [BatchShape(8, 8, 1), BatchShape(64, 5, 64)]
    inputs = torch.empty(shapes[1].packed_size, dtype=torch.int32, device=META)
    for batch_of in (lambda: mixed, *(partial(state.batch, inputs, shape) for shape in shapes)):
        with Watch() as watch:
            assert model.logits(model(batch_of())).is_meta
        assert set(watch.counts) == {"launch"}


def test_a_step_reads_back_once_and_launches_no_more_for_more_rows(build, tiny_llama):
    def counts(copies):
        runner = ModelRunner(*build(tiny_llama), ProcessGroup())
        runner.open(pb.Open(vocab_size=290, tokenizer_json=(tiny_llama / "tokenizer.json").read_text(), eos_ids=[1]))
        kinds = [{}, {"frequency_penalty": 1, "logit_bias": {4: 2}}, {"watermark": pb.Watermark(gamma=0.5, delta=1)}]
        kinds += [{"grammar": "start: /a+/", "processed_logprobs": True, "top_logprobs": 3}]
        admitted = [
            pb.Admission(id=index, token_ids=[5, 6], prompt_tokens=2, blocks=[3], sampling=pb.Sampling(**kind))
            for index, kind in enumerate(kinds * copies)
        ]
        admitted[0].prompt_logprobs = True
        with Watch() as watch:
            ids = range(len(admitted))
            result = runner.step(pb.Step(admitted=admitted, admissions=ids, token_counts=[2] * len(ids)))
        assert (list(result.admissions), len(result.prompt_logprobs[0].logprobs)) == (list(ids), 1)
        return [watch.counts[kind] for kind in ("read back", "upload", "launch")]

    few, many = counts(2), counts(9)
    assert few == many
    assert few[0] == 1


def test_one_copy_keeps_types_and_shapes():
    tensors = [torch.randn(3), torch.arange(6, dtype=torch.int32).view(2, 3).T, torch.empty(3, 0), torch.randn(3, 2)]
    torch.testing.assert_close([torch.from_numpy(each) for each in Readback(tensors).wait()], tensors, atol=0, rtol=0)
