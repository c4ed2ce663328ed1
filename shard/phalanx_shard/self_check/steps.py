"""Checks whole steps, once the kernels have passed: graphs against eager mode, and overlapped against serial.

Both use blocks 1 to 3, which the smallest cache has, and raise MismatchError only after their last collective.
"""

import numpy as np
import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.cache_groups import whole_table
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.execution.cuda_graphs import StepGraphs
from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.execution.transfers import upload
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.self_check.fallback import MismatchError, compare
from phalanx_shard.self_check.invariance import require_same_bits

# Padding changes the order of cuBLAS's sums, and many layers magnify that. A stale input is off by far more.
_TOLERANCE = 0.2
_PROMPT_TOKENS = 38


def check_replay(runner: ModelRunner, graphs: StepGraphs, config: ModelConfig, adapter: int, is_exact: bool) -> None:
    """Two prompts, then two tokens beside one as with a draft, and then a decode of tokens from the device."""

    def hidden_states(used: StepGraphs | None, salt: int) -> torch.Tensor:
        runner.graphs, admitted = used, _admissions(runner, config, adapter, salt)
        runner.open(pb.Open(vocab_size=config.vocab_size))
        try:
            step = pb.Step(admitted=admitted, admissions=[1, 2], token_counts=[admitted[0].prompt_tokens - 2, 1])
            first = runner.launch_forward(step)[1].clone()
            work, second = runner.launch_forward(pb.Step(admissions=[1, 2], token_counts=[2, 1]))
            second = second.clone()
            runner.device_state.note_sampled(work.slots, upload(admitted[1].token_ids, np.int32, second.device))
            return torch.cat([first, second, runner.launch_forward(pb.Step(admissions=[2, 1], token_counts=[1, 1]))[1]])
        finally:
            runner.graphs = None

    hidden_states(None, salt=1)  # so that a replay finds in the cache only what it writes itself
    replayed, plain = hidden_states(graphs, salt=2), hidden_states(None, salt=2)
    if is_exact:
        require_same_bits("the replayed step", replayed, plain)
    compare("the replayed step", replayed, plain, _TOLERANCE)


def check_overlap(runner: ModelRunner, config: ModelConfig, adapter: int) -> None:
    """The same steps have the same shapes, so the results must be equal, unless one step disturbs another's memory."""
    admitted = _admissions(runner, config, adapter, salt=1, temperature=1, repetition_penalty=1.3, top_logprobs=1)
    steps = [pb.Step(admitted=admitted, admissions=[1, 2], token_counts=[len(each.token_ids) for each in admitted])]
    steps += [pb.Step(admissions=each, token_counts=[1] * len(each)) for each in ([1, 2], [2], [2, 1])]
    runner.open(pb.Open(vocab_size=config.vocab_size))
    serial = [runner.step(step) for step in steps]
    runner.open(pb.Open(vocab_size=config.vocab_size))
    launched = [runner.launch(step) for step in steps]
    # As bytes, in which a NaN equals itself. The liveness probe judges whether the model's numbers are sound.
    if [_bytes(each.collect()) for each in launched] != [_bytes(result) for result in serial]:
        raise MismatchError("steps that were launched ahead gave other tokens or logprobs than serial ones")


def _admissions(
    runner: ModelRunner, config: ModelConfig, adapter: int, salt: int, **sampling: object
) -> list[pb.Admission]:
    length = min(_PROMPT_TOKENS, config.context_tokens - 2)
    ids = [(101 * salt + 7919 * index) % config.vocab_size for index in range(length)]
    settings = GREEDY.to_proto(**sampling)
    first, second = (whole_table(runner.cache_groups, blocks) for blocks in ([3, 1], [2]))
    return [
        pb.Admission(id=1, token_ids=ids, prompt_tokens=length, blocks=first, sampling=settings, adapter=adapter),
        pb.Admission(id=2, token_ids=ids[-2:], prompt_tokens=2, blocks=second, sampling=settings),
    ]


def _bytes(result: pb.StepResult) -> bytes:
    return result.SerializeToString(deterministic=True)
