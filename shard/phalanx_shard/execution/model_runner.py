"""The model runner: executes the router's steps. Every rank runs the forward pass, and only rank 0 samples."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.execution.batch import Batch, Chunk
from phalanx_shard.execution.cuda_graphs import DecodeGraphs
from phalanx_shard.execution.sequence import SequenceState
from phalanx_shard.execution.transfers import read_back, upload
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.layers.causal_lm import CausalLM
from phalanx_shard.sampling import sampler
from phalanx_shard.sampling.grammar import Grammars

# Bounds the [rows, vocabulary] logits that scoring a prompt holds at once.
_PROMPT_ROWS_PER_SLICE = 64


class ModelRunner:
    def __init__(self, model: CausalLM, kernels: Kernels, group: ProcessGroup) -> None:
        self.group = group
        self.graphs: DecodeGraphs | None = None
        self._model = model
        self._kernels = kernels
        self._forward = kernels.compile(model) if model.is_recordable else model
        self._sequences: dict[int, SequenceState] = {}
        self._vocab_size = 0
        self.grammars = Grammars(pb.Open())

    def open(self, request: pb.Open) -> None:
        self._sequences.clear()
        self._vocab_size = request.vocab_size
        if self.group.rank == 0:
            self.grammars = Grammars(request)
        self.group.reset()

    @torch.inference_mode()
    def step(self, step: pb.Step) -> pb.StepResult:
        self._apply_changes(step)
        sequences = [self._sequences[admission] for admission in step.admissions]
        draft_limits = dict(step.draft_limits)
        chunks = [
            sequence.advance(count, draft_limits.get(sequence.admission, 0))
            for sequence, count in zip(sequences, step.token_counts, strict=True)
        ]
        if self.graphs is not None and self.graphs.covers(chunks):
            hidden = self.graphs.replay(chunks)
        else:
            hidden = self._forward(Batch.of(chunks, self._kernels.device))

        # All that follows is queued behind the forward pass, and then read back at once.
        wanted = [hidden.sum(dim=1, dtype=torch.float32)]
        prompts: list[tuple[SequenceState, sampler.Scores]] = []
        caught_up: list[SequenceState] = []
        last_rows: list[int] = []
        end = 0
        for sequence, chunk in zip(sequences, chunks, strict=True):
            first, end = end, end + len(chunk.token_ids)
            if sequence.wants_prompt_logprobs:
                for scores in self._score_prompt(sequence, chunk, hidden[first:end]):
                    prompts.append((sequence, scores))
                    wanted += scores.tensors
            if sequence.is_caught_up:
                caught_up.append(sequence)
                last_rows += range(end - 1 - len(sequence.draft), end)
        if caught_up:
            drawn, token_ids = self._sample(caught_up, hidden, last_rows)
            wanted += [token_ids] if drawn is None else drawn.tensors
        values = iter(read_back(wanted))

        result = pb.StepResult(step_id=step.id, finite=True)
        _report_not_finite(sequences, chunks, next(values), result)
        for sequence, scores in prompts:
            _report_prompt(sequence, scores.unpack(values), result)
        if caught_up:
            tokens = [] if drawn is None else drawn.unpack(values)
            _accept(caught_up, [token.token_id for token in tokens] or next(values), tokens, result)
        return result

    def _apply_changes(self, step: pb.Step) -> None:
        for admission in step.released:
            del self._sequences[admission]
        for admitted in step.admitted:
            self._sequences[admitted.id] = SequenceState(admitted, self.grammars)
        for admission, block in zip(step.grown_admissions, step.grown_blocks, strict=True):
            self._sequences[admission].blocks.append(block)

    def _logits(self, hidden: Tensor) -> Tensor | None:
        logits = self._model.logits(hidden)
        return None if logits is None else logits[:, : self._vocab_size]

    def _sample(
        self, sequences: list[SequenceState], hidden: Tensor, last_rows: list[int]
    ) -> tuple[sampler.Scores | None, Tensor]:
        """Every rank gets the token ids, and only rank 0 their scores."""
        device = self._kernels.device
        if len(last_rows) < hidden.shape[0]:
            hidden = hidden.index_select(0, upload(last_rows, np.int64, device))
        if (logits := self._logits(hidden)) is None:
            return None, self.group.broadcast(torch.zeros(len(last_rows), dtype=torch.int32, device=device))
        rows = [sampler.Row(sequence, count) for sequence in sequences for count in range(len(sequence.draft) + 1)]
        drawn = sampler.sample(self._kernels, logits, rows)
        return drawn, self.group.broadcast(drawn.tensors[0])

    def _score_prompt(self, sequence: SequenceState, chunk: Chunk, hidden: Tensor) -> Iterator[sampler.Scores]:
        """A row's logits score the token after it."""
        following = sequence.token_ids[chunk.first_position + 1 : sequence.prompt_tokens][: len(chunk.token_ids)]
        for first in range(0, len(following), _PROMPT_ROWS_PER_SLICE):
            targets = following[first : first + _PROMPT_ROWS_PER_SLICE]
            if (logits := self._logits(hidden[first : first + len(targets)])) is not None:
                yield sampler.score(self._kernels, logits, targets, sequence.settings.top_logprobs)


def _report_not_finite(
    sequences: list[SequenceState], chunks: list[Chunk], row_sums: list[float], result: pb.StepResult
) -> None:
    if math.isfinite(sum(row_sums)):
        return
    result.finite = False
    sums = iter(row_sums)
    for sequence, chunk in zip(sequences, chunks, strict=True):
        if not math.isfinite(sum(islice(sums, len(chunk.token_ids)))):
            result.errors[sequence.admission] = sampler.NOT_FINITE


def _report_prompt(sequence: SequenceState, tokens: list[sampler.Scored], result: pb.StepResult) -> None:
    reported = result.prompt_logprobs[sequence.admission]
    for token in tokens:
        _note_error(sequence, token, result)
        reported.logprobs.append(token.logprob)
        if token.alternatives is not None:
            reported.alternatives.append(token.alternatives)


def _accept(
    sequences: list[SequenceState], token_ids: list[int], tokens: list[sampler.Scored], result: pb.StepResult
) -> None:
    first = 0
    for sequence in sequences:
        end = first + len(sequence.draft) + 1
        accepted = sequence.accept(token_ids[first:end])
        if sequence.draft:
            result.drafts[sequence.admission].CopyFrom(pb.Draft(guessed=len(sequence.draft), right=accepted - 1))
        for token in tokens[first : first + accepted]:
            _report(sequence, token, result)
        first = end


def _note_error(sequence: SequenceState, token: sampler.Scored, result: pb.StepResult) -> None:
    if token.error is not None:
        result.errors[sequence.admission] = token.error
        result.finite &= math.isfinite(token.logprob)


def _report(sequence: SequenceState, token: sampler.Scored, result: pb.StepResult) -> None:
    _note_error(sequence, token, result)
    if sequence.admission in result.errors:
        return
    if token.alternatives is not None:
        result.alternatives[len(result.token_ids)].CopyFrom(token.alternatives)
    result.admissions.append(sequence.admission)
    result.token_ids.append(token.token_id)
    result.logprobs.append(token.logprob)
