"""The host's share of a GPU shard's step, at Llama-3-8B's shape. Needs no GPU: `python -m benchmarks.host_time`.

The real service and model runner get steps as from a router that is one step ahead. Tensors are on the meta device,
and Triton's launches are stubbed. In place of a GPU, a clock makes each step take a fixed time after the one before.
"""

import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import torch
from triton.runtime.jit import JITFunction

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.protocol import RESERVED_BLOCKS, TOKENS_PER_BLOCK, blocks_for
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.execution import transfers
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.dummy_weights import MetaWeights
from phalanx_shard.loader.loading import LoadedShard, assemble
from phalanx_shard.options import ShardOptions
from phalanx_shard.service import ShardService
from tests.support import meta_gpu
from tests.support.in_process import LLAMA_3_8B

STEP_SECONDS = 0.006  # about the least that an H100 needs to read the weights
STEPS = 300
PENALIZED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
# Streams that decode, their sampling, and the prompt tokens beside them in each step.
LOADS = {
    "1 stream, greedy": (1, {}, 0),
    "32 streams, greedy": (32, {}, 0),
    "256 streams, greedy": (256, {}, 0),
    "256 streams, sampled and penalised": (256, PENALIZED, 0),
    "Mixed: 64 streams and 256 prompt tokens": (64, {}, 256),
}
CONTEXT_TOKENS = 1000
_CHUNKS_PER_PROMPT = 4


class Clock:
    """Stands for the GPU's stream. A step's read-back is the last thing that its launch queues."""

    def __init__(self) -> None:
        self.idle_seconds: list[float] = []  # before each step
        self._busy_until = time.perf_counter()

    def mark_stream(self, _: torch.device):
        now = time.perf_counter()
        self.idle_seconds.append(max(now - self._busy_until, 0))
        end = self._busy_until = max(now, self._busy_until) + STEP_SECONDS

        def wait() -> None:
            if (left := end - time.perf_counter()) > 0:
                time.sleep(left)

        return wait


def plan(streams: int, sampling: dict[str, float], chunk_tokens: int) -> Iterator[pb.Step]:
    """A step for each stream's prompt, and then steady ones. Streams get their blocks as they need them."""
    numbers, blocks = count(1), count(RESERVED_BLOCKS)

    def admit(tokens: int) -> pb.Admission:
        number, prompt = next(numbers), random.choices(range(LLAMA_3_8B["vocab_size"]), k=tokens)
        settings, table = GREEDY.to_proto(**sampling, seed=number), islice(blocks, blocks_for(tokens))
        return pb.Admission(id=number, token_ids=prompt, prompt_tokens=tokens, blocks=table, sampling=settings)

    lengths = {}
    for stream in (admit(CONTEXT_TOKENS + index % TOKENS_PER_BLOCK) for index in range(streams)):
        lengths[stream.id] = stream.prompt_tokens
        yield pb.Step(admitted=[stream], admissions=[stream.id], token_counts=[stream.prompt_tokens])
    prompts: list[int] = []
    for index in count():
        grown = [number for number, length in lengths.items() if (length + index) % TOKENS_PER_BLOCK == 0]
        step = pb.Step(grown_admissions=grown, grown_blocks=islice(blocks, len(grown)))
        if chunk_tokens and index % _CHUNKS_PER_PROMPT == 0:
            step.released.extend(prompts)
            step.admitted.append(admit(chunk_tokens * _CHUNKS_PER_PROMPT))
            prompts = [step.admitted[0].id]
        step.admissions.extend([*lengths, *prompts])
        step.token_counts.extend([1] * streams + [chunk_tokens] * len(prompts))
        yield step


def measure(shard: LoadedShard, steps: list[pb.Step]) -> tuple[float, list[float]]:
    """Over the last STEPS: the processor's seconds per step, in all threads, and the GPU's idle seconds before each."""
    opening = pb.Command(open=pb.Open(vocab_size=shard.info.vocab_size))
    messages = [command.SerializeToString() for command in (opening, *(pb.Command(step=step) for step in steps))]
    service, clock, room = ShardService(1, pb.JoinReply()), Clock(), threading.Semaphore(2)
    service.loaded.set_result(shard)
    transfers.mark_stream = clock.mark_stream
    times = []
    for result in service.Run((pb.Command.FromString(each) for each in messages if room.acquire()), None):
        assert result.SerializeToString() and not result.errors
        times.append(time.process_time())
        room.release()
    # The last result comes with no launch beside it.
    return (times[-2] - times[-2 - STEPS]) / STEPS, clock.idle_seconds[-STEPS:]


def use_native_shape_checks() -> torch.library.Library:
    """torch replaces its C++ meta kernels, which are the checks before a real launch, with Python that takes 0.2 ms.

    Three operations have no C++ one. They are stubbed for as long as the result is kept.
    """
    torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    stubs = torch.library.Library("aten", "IMPL", "Meta")
    stubs.impl("index_select", lambda rows, _, index: rows.new_empty(index.shape + rows.shape[1:]))
    for name in ("index_add_", "index_copy_"):
        stubs.impl(name, lambda target, *_: target)
    return stubs


def main() -> None:
    meta_gpu.install()
    JITFunction.run = lambda *_, **__: None
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps(LLAMA_3_8B))
        options = ShardOptions(model_path=Path(name), device="cuda", shard_threads=1)
        shard = assemble(options, Path(), ModelConfig.of(options), MetaWeights(torch.bfloat16))
    _stubs = use_native_shape_checks()
    print("| Load | Host's work, ms per step | GPU idle, median ms | Steps launched before the last had ended |")
    print("|---|---|---|---|")
    for title, (streams, sampling, chunk_tokens) in LOADS.items():
        seconds, idle = measure(shard, list(islice(plan(streams, sampling, chunk_tokens), streams + 10 + STEPS)))
        print(f"| {title} | {1e3 * seconds:.2f} | {1e3 * statistics.median(idle):.2f} | {idle.count(0) / STEPS:.0%} |")


if __name__ == "__main__":
    main()
