"""The collectives of GPU ranks: their order on torch's fake process group, and the sum in rank order over gloo."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.distributed.ordered_group import MOST_GATHERED_BYTES, OrderedProcessGroup
from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.loader.building import build_model
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.dummy_weights import MetaWeights, noise
from phalanx_shard.loader.weight_loader import WeightLoader
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform.backends import Platform
from tests.support.in_process import LLAMA_3_8B
from tests.support.marks import breadth
from tests.support.pretend_gpu import PretendGpu

LLAMA_3_70B = LLAMA_3_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
RANKS = 8


class MetaGpu(PretendGpu):
    device = torch.device("meta")


class Collectives(TorchDispatchMode):
    """Lists each collective with what all ranks must agree on. A copy from the meta device gives zeros."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if operator.namespace == "c10d":
            assert all(tensor.is_contiguous() for tensor in tensors)
            self.calls.append((operator.overloadpacket.__name__.strip("_"), tensors[-1].shape, tensors[-1].dtype))
        elif operator.overloadpacket in (aten._to_copy, aten.to) and args[0].is_meta:
            if torch.device("cpu") in [*args[1:], *kwargs.values()]:
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        elif operator is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0].zero_()
        return operator(*args, **kwargs)


def steps():
    """Part of a prompt; its end, scored, beside another; decodes; and a decode after the other has left."""
    sampled = GREEDY.to_proto(temperature=0.7, top_p=0.9, repetition_penalty=1.1, top_logprobs=2)
    long = pb.Admission(id=1, token_ids=[7] * 90, prompt_tokens=90, blocks=[3, 4, 5], sampling=sampled)
    short = pb.Admission(id=2, token_ids=[5, 6], prompt_tokens=2, blocks=[6], sampling=GREEDY.to_proto())
    short.prompt_logprobs = True
    yield pb.Step(admitted=[long], admissions=[1], token_counts=[70])
    yield pb.Step(admitted=[short], admissions=[1, 2], token_counts=[20, 2])
    yield pb.Step(admissions=[1, 2], token_counts=[1, 1])
    yield pb.Step(released=[2], admissions=[1], token_counts=[1])


def collectives_of(directory, rank, batch_invariant):
    settings = {"device": "cuda", "num_shard": RANKS, "rank": rank, "batch_invariant": batch_invariant}
    options = ShardOptions(model_path=directory, shard_threads=torch.get_num_threads(), **settings)
    dtype, config = torch.bfloat16, ModelConfig(directory)
    platform = Platform(options, directory / f"rendezvous-{rank}", MetaGpu(rank, 1.0), dtype)
    try:
        kernels = platform.tuned_kernels()
        model = build_model(WeightLoader(config, MetaWeights(dtype), kernels, platform.group, dtype))
        model.cache.allocate(8, dtype)
        runner = ModelRunner(model, kernels, platform.group)
        runner.open(pb.Open(vocab_size=config.vocab_size))
        with Collectives() as watch:
            for step in steps():
                runner.step(step)
        return watch.calls
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("layers", [1, breadth(80)])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_all_ranks_of_a_70b_model_call_the_same_collectives(tmp_path, monkeypatch, layers, batch_invariant):
    def join_fake_group(backend, rank, world_size, **_):
        join("fake", store=FakeStore(), rank=rank, world_size=world_size)

    join = distributed.init_process_group
    monkeypatch.setattr(distributed, "init_process_group", join_fake_group)
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # which the group sets
        monkeypatch.setenv(name, "lo")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B | {"num_hidden_layers": layers}))
    first, *others = (collectives_of(tmp_path, rank, batch_invariant) for rank in range(RANKS))
    assert all(calls == first for calls in others)
    sums = 2 * layers + 1  # in each step, of which two are large
    expected = {"alltoall_base": 2 * sums, "allgather_base": 4 * sums} if batch_invariant else {"allreduce": 4 * sums}
    assert Counter(name for name, *_ in first) == expected | {"gather": 4, "broadcast": 3}


def add_up_on_three_ranks(rank, rendezvous):
    """Rank 0's numbers cancel rank 1's, so any other order loses rank 2's."""

    def add(parts):
        return sum(parts.float()).to(parts.dtype)

    group = OrderedProcessGroup(rank, 3, rendezvous, torch.device("cpu"), add)
    for rows in (1, 7, MOST_GATHERED_BYTES // (3 * 2 * 1001) + 1):
        large, small = (noise(rows, 1001, dtype=torch.bfloat16, seed=seed) for seed in range(2))
        assert torch.equal(group.all_reduce([large * 2**30, -large * 2**30, small][rank]), small)
    distributed.destroy_process_group()


@pytest.mark.models
def test_the_sum_is_in_rank_order_at_any_size(tmp_path):
    command = [sys.executable, "-m", "tests.shard.distributed.test_collectives"]
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path / "r"], cwd=Path(__file__).parents[3]) for rank in range(3)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    add_up_on_three_ranks(int(sys.argv[1]), Path(sys.argv[2]))
