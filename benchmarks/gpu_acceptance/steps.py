"""Turning a load into the steps that a router would send, and running them as a shard does."""

from collections.abc import Iterator, Sequence
from itertools import count, islice

from benchmarks.gpu_acceptance.loads import WARM_UP_STEPS, Load, random_prompt
from benchmarks.gpu_acceptance.results import SkippedError
from benchmarks.gpu_acceptance.scale import SCALE
from phalanx.internal import shard_pb2 as pb
from phalanx.internal.protocol import RESERVED_BLOCKS, blocks_for
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.execution.model_runner import ModelRunner


class Steps:
    """Planned beforehand, so that only the shard's own work is timed. A sequence gets all its blocks at the start."""

    def __init__(self, load: Load, num_blocks: int) -> None:
        self._load = load
        self._free_blocks, self._numbers = iter(range(RESERVED_BLOCKS, num_blocks)), count(1)
        streams = [self._admission(tokens, WARM_UP_STEPS + load.steps + 1) for tokens in load.contexts]
        self.untimed = list(self._prefills(streams))
        steady = list(islice(self._steady([stream.id for stream in streams]), WARM_UP_STEPS + load.steps))
        self.untimed += steady[:WARM_UP_STEPS]
        self.timed = steady[WARM_UP_STEPS:]

    def _admission(self, tokens: int, new_tokens: int) -> pb.Admission:
        wanted, number = blocks_for(tokens + new_tokens), next(self._numbers)
        if len(blocks := list(islice(self._free_blocks, wanted))) < wanted:
            raise SkippedError("this card's KV cache is too small")
        sampling = GREEDY.to_proto(**self._load.sampling or {}, seed=number)
        prompt = random_prompt(tokens)
        return pb.Admission(id=number, token_ids=prompt, prompt_tokens=tokens, blocks=blocks, sampling=sampling)

    @staticmethod
    def _prefills(streams: Sequence[pb.Admission]) -> Iterator[pb.Step]:
        step = pb.Step()
        for stream in streams:
            for first in range(0, stream.prompt_tokens, SCALE.step_tokens):
                tokens = min(stream.prompt_tokens - first, SCALE.step_tokens)
                if sum(step.token_counts) + tokens > SCALE.step_tokens:
                    yield step
                    step = pb.Step()
                step.admitted.extend([stream] * (first == 0))
                step.admissions.append(stream.id)
                step.token_counts.append(tokens)
        if streams:
            yield step

    def _steady(self, decoding: list[int]) -> Iterator[pb.Step]:
        load = self._load
        token_counts = [1] * len(decoding) + [load.chunk_tokens] * load.chunks
        while True:
            prompts = [self._admission(load.chunk_tokens * load.chunks_per_prompt, 1) for _ in range(load.chunks)]
            admissions = decoding + [prompt.id for prompt in prompts]
            for chunk in range(load.chunks_per_prompt):
                yield pb.Step(admitted=prompts * (chunk == 0), admissions=admissions, token_counts=token_counts)


def run_ahead(runner: ModelRunner, steps: Sequence[pb.Step]) -> list[pb.StepResult]:
    """Launches each step before it collects the one before. The device is idle again when this returns."""
    results, running = [], runner.launch(steps[0])
    for step in steps[1:]:
        following = runner.launch(step)
        results.append(running.collect())
        running = following
    results.append(running.collect())
    for result in results:
        if result.errors or not result.finite:
            raise ArithmeticError(f"a step failed: {dict(result.errors)}")
    return results
