"""Speculative decoding with a draft model: a small model with the same tokenizer guesses one token per pass.

Its KV cache follows the served model's first block table, so the router's prefix cache and preemption serve both.
It is filled only when a sequence is about to draft, so prompts and busy batches pay nothing for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from weakref import WeakKeyDictionary

import numpy as np
import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.protocol import TOKENS_PER_BLOCK
from phalanx_shard.execution.cuda_graphs import StepGraphs
from phalanx_shard.execution.forward_pass import ForwardPass
from phalanx_shard.execution.sequence import SequenceState, Span, StepWork
from phalanx_shard.execution.transfers import Readback
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.sampling.sampler import Sampler
from phalanx_shard.speculative.drafter import Drafter, count_right
from phalanx_shard.speculative.policy import Budget, Calibration, Costs, HitRate


@dataclass
class _Progress:
    """The draft model's state for one sequence."""

    computed_tokens: int = 0  # in its cache, the last proposal's guesses included
    hit_rate: HitRate = field(default_factory=HitRate)
    # The last proposal, with the guess that was not worth verifying, since that also shows how the model is doing.
    first_position: int = 0
    guesses: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    chance: float = 1.0  # that all the guesses are right


class ModelDrafter(Drafter):
    def __init__(
        self, forward: ForwardPass, config: ModelConfig, sampler: Sampler, max_catch_up_tokens: int, num_groups: int = 1
    ) -> None:
        """The sampler is the served model's, so that a guess is drawn with the number that the real token will get."""
        self.forward, self.context_tokens = forward, config.context_tokens
        self.graphs: StepGraphs | None = None
        self.costs: Costs | None = None  # it makes no drafts until they are measured
        self._sampler, self._max_catch_up_tokens = sampler, max_catch_up_tokens
        self._num_groups = num_groups  # of the served model
        self._own_vocab_size = self._vocab_size = config.vocab_size
        self._progress: WeakKeyDictionary[SequenceState, _Progress] = WeakKeyDictionary()
        self._full_blocks: set[int] = set()  # in its own cache
        self._calibrations = (Calibration(), Calibration())  # for greedy sequences, and for sampled ones

    def open(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._full_blocks.clear()

    def note_step(self, step: pb.Step) -> None:
        self._full_blocks.difference_update(step.grown_blocks[:: self._num_groups])
        for admission in step.admitted:
            first = admission.computed_tokens // TOKENS_PER_BLOCK * self._num_groups
            self._full_blocks.difference_update(admission.blocks[first :: self._num_groups])

    def propose(self, limits: Mapping[SequenceState, int], step: pb.Step) -> Mapping[SequenceState, list[int]]:
        if self.costs is None:
            return {}
        budget = Budget(self.costs, len(step.admissions), sum(step.token_counts))
        drafts: dict[SequenceState, list[int]] = {sequence: [] for sequence in limits}
        states = {sequence: self._reviewed(sequence) for sequence in limits}
        going, depth = list(limits), 0
        while going := [each for each in going if depth < min(limits[each], self._room(each))]:
            chosen = budget.choose([states[each].chance * states[each].hit_rate.value for each in going])
            spans = self._spans(list(compress(going, chosen)))
            going = []
            for sequence, guess, confidence in self.run(spans, depth) if spans else ():
                state = states[sequence]
                state.guesses.append(guess)
                state.confidences.append(confidence)
                state.chance *= self._calibration(sequence).chance(confidence)
                if budget.takes(state.chance):
                    drafts[sequence].append(guess)
                    going.append(sequence)
            depth += 1
        return drafts

    def run(self, spans: Sequence[Span], depth: int) -> list[tuple[SequenceState, int, float]]:
        """One pass. Each span that samples gets a guess, which follows `depth` others, and that guess's probability."""
        work = StepWork.of(spans)
        work.token_ids.clip(max=self._own_vocab_size - 1, out=work.token_ids)
        hidden = self.forward(work, self.graphs)
        if not len(work.sampled.rows):
            return []
        logits = self.forward.logits(hidden, work.sampled.rows)
        assert logits is not None
        if (missing := self._vocab_size - logits.shape[1]) > 0:
            logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
        guesses, logprobs = Readback(self._sampler.guess(logits[:, : self._vocab_size], work, depth)).wait()
        sequences = [span.sequence for span in spans if span.samples]
        confidences = np.exp(np.where(logprobs <= 0, logprobs, -np.inf))  # a NaN gives 0
        return list(zip(sequences, guesses.tolist(), confidences.tolist(), strict=True))

    def _room(self, sequence: SequenceState) -> int:
        """How many guesses fit in the draft model's context."""
        return self.context_tokens - len(sequence.token_ids)

    def _calibration(self, sequence: SequenceState) -> Calibration:
        return self._calibrations[sequence.settings.temperature > 0]

    def _reviewed(self, sequence: SequenceState) -> _Progress:
        """Learn from the tokens that have come since the last proposal, and drop the wrong guesses from the cache."""
        state, length = self._progress.setdefault(sequence, _Progress()), len(sequence.token_ids)
        if state.guesses:
            sampled = sequence.token_ids[state.first_position : state.first_position + len(state.guesses)]
            right = count_right(state.guesses, sampled)
            for index in range(min(right + 1, len(sampled))):
                state.hit_rate.note(index < right)
                self._calibration(sequence).note(state.confidences[index], index < right)
            state.computed_tokens = min(state.computed_tokens, state.first_position + right, length - 1)
        else:
            state.hit_rate.note_idle_step()
        state.first_position, state.guesses, state.confidences, state.chance = length, [], [], 1.0
        return state

    def _spans(self, sequences: list[SequenceState]) -> list[Span]:
        """What each lacks, which counts as computed from here on. A long gap is closed over several steps."""
        spans, spare_tokens = [], self._max_catch_up_tokens
        for sequence in sequences:
            state, length = self._progress[sequence], len(sequence.token_ids)
            if state.guesses:
                spans.append(Span(sequence, state.computed_tokens, state.guesses[-1:], samples=True))
                state.computed_tokens += 1
                continue
            block, stride = state.computed_tokens // TOKENS_PER_BLOCK, self._num_groups
            while (block + 1) * TOKENS_PER_BLOCK < length and sequence.blocks[block * stride] in self._full_blocks:
                block += 1
            first = max(state.computed_tokens, block * TOKENS_PER_BLOCK)
            state.computed_tokens = end = min(length, first + 1 + spare_tokens)
            spare_tokens -= end - first - 1
            spans.append(Span(sequence, first, sequence.token_ids[first:end], samples=end == length))
            # From the block before, which may have been completed by a guess that has turned out right.
            self._full_blocks.update(
                sequence.blocks[max(block - 1, 0) * stride : end // TOKENS_PER_BLOCK * stride : stride]
            )
        return spans
