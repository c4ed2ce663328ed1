"""Running the router's steps. Every rank does the same, except that only rank 0 has logits and samples."""

import math

import torch
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.batch import Batch, Chunk
from phalanx_shard.group import Group
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.layers.decoder import Decoder
from phalanx_shard.sampling import sampler
from phalanx_shard.sampling.grammar import Grammars
from phalanx_shard.sequence import SequenceState

# Bounds the [rows, vocabulary] logits that scoring a prompt holds at once.
_PROMPT_ROWS_PER_SLICE = 64


class Runner:
    def __init__(self, model: Decoder, kernels: Kernels, group: Group) -> None:
        self.group = group
        self._model = model
        self._kernels = kernels
        self._forward = kernels.compile(model)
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
        hidden = self._forward(Batch.of(chunks, self._kernels.device))

        result = pb.StepResult(step_id=step.id, finite=math.isfinite(hidden.sum(dtype=torch.float32)))
        caught_up: list[SequenceState] = []
        last_rows: list[int] = []
        rows = slice(0, 0)
        for sequence, chunk in zip(sequences, chunks, strict=True):
            rows = slice(rows.stop, rows.stop + len(chunk.token_ids))
            if not result.finite and not hidden[rows].isfinite().all():
                result.errors[sequence.admission] = sampler.NOT_FINITE
            if sequence.wants_prompt_logprobs:
                self._score_prompt(sequence, chunk, hidden[rows], result)
            if sequence.is_caught_up:
                caught_up.append(sequence)
                last_rows += range(rows.stop - 1 - len(sequence.draft), rows.stop)
        if caught_up:
            self._sample(caught_up, hidden if len(last_rows) == hidden.shape[0] else hidden[last_rows], result)
        return result

    def _apply_changes(self, step: pb.Step) -> None:
        for admission in step.released:
            del self._sequences[admission]
        for admitted in step.admitted:
            self._sequences[admitted.id] = SequenceState(admitted, self.grammars)
        for admission, block in zip(step.grown_admissions, step.grown_blocks, strict=True):
            self._sequences[admission].blocks.append(block)

    def _logits(self, hidden: Tensor) -> Tensor | None:
        logits = self._model.head.logits(hidden)
        return None if logits is None else logits[:, : self._vocab_size]

    def _sample(self, sequences: list[SequenceState], hidden: Tensor, result: pb.StepResult) -> None:
        rows = [sampler.Row(sequence, guessed) for sequence in sequences for guessed in range(len(sequence.draft) + 1)]
        logits = self._logits(hidden)
        drawn = [] if logits is None else sampler.sample(self._kernels, logits, rows)
        token_ids = [token.token_id for token in drawn] or [0] * len(rows)
        if self.group.size > 1:
            decided = torch.tensor(token_ids, dtype=torch.int32, device=self._kernels.device)
            token_ids = self.group.broadcast(decided).tolist()
        first = 0
        for sequence in sequences:
            end = first + len(sequence.draft) + 1
            accepted = sequence.accept(token_ids[first:end])
            if sequence.draft:
                result.drafts[sequence.admission].CopyFrom(pb.Draft(guessed=len(sequence.draft), right=accepted - 1))
            for token in drawn[first : first + accepted]:
                _report(sequence, token, result)
            first = end

    def _score_prompt(self, sequence: SequenceState, chunk: Chunk, hidden: Tensor, result: pb.StepResult) -> None:
        """A row's logits score the token after it."""
        following = sequence.token_ids[chunk.first_position + 1 : sequence.prompt_tokens][: len(chunk.token_ids)]
        for first in range(0, len(following), _PROMPT_ROWS_PER_SLICE):
            targets = following[first : first + _PROMPT_ROWS_PER_SLICE]
            if (logits := self._logits(hidden[first : first + len(targets)])) is None:
                continue
            ids = torch.tensor(targets, dtype=torch.int32, device=logits.device)
            reported = result.prompt_logprobs[sequence.admission]
            for token in sampler.score(self._kernels, logits, ids, [sequence.settings.top_logprobs] * len(targets)):
                _note_error(sequence, token, result)
                reported.logprobs.append(token.logprob)
                if token.alternatives is not None:
                    reported.alternatives.append(token.alternatives)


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
