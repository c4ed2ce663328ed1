"""The model runner: launches the router's steps. Every rank does the same, but only rank 0 has logits and samples.

`launch` only queues work on the device, and needs no result of the step before: a decode's input token is already
there. It waits for earlier steps only where the host needs their tokens: before proposing drafts, and, once the
forward pass is queued, for grammars and watermarks.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.execution.batch import NO_ADAPTER
from phalanx_shard.execution.cuda_graphs import StepGraphs
from phalanx_shard.execution.device_state import BatchShape, DeviceState
from phalanx_shard.execution.launched_step import LaunchedStep
from phalanx_shard.execution.sequence import SequenceTable, Work
from phalanx_shard.execution.transfers import upload
from phalanx_shard.kernels.interface import Kernels
from phalanx_shard.layers.causal_lm import CausalLM
from phalanx_shard.sampling.grammar import Grammars
from phalanx_shard.sampling.sampler import Sampler, Scores

# Bounds the [rows, vocabulary] logits that scoring a prompt holds at once.
_PROMPT_ROWS_PER_SLICE = 64


class ModelRunner:
    def __init__(self, model: CausalLM, kernels: Kernels, group: ProcessGroup) -> None:
        self.group = group
        self.graphs: StepGraphs | None = None
        self.overlaps_steps = False  # whether a server should launch a step before it has collected the last
        self.device_state = DeviceState(kernels.device)
        self.sampler = Sampler(kernels)
        self.grammars = Grammars(pb.Open())
        self._model = model
        self._device = kernels.device
        self._forward = kernels.compile(model) if model.is_recordable else model
        self._sequences = SequenceTable()
        self._unabsorbed: deque[LaunchedStep] = deque()
        self._vocab_size = 0

    def open(self, request: pb.Open) -> None:
        # A dead router may have sent its last step to some ranks only. Those must not answer the next router, or its
        # steps' collectives would be paired with that one's.
        self._absorb(keep=0)
        self._sequences = SequenceTable()
        self._vocab_size = request.vocab_size
        if self.group.rank == 0:
            self.grammars = Grammars(request)
        self.group.reset()

    def step(self, step: pb.Step) -> pb.StepResult:
        return self.launch(step).collect()

    @torch.inference_mode()
    def launch(self, step: pb.Step) -> LaunchedStep:
        work, hidden = self.launch_forward(step)
        row_sums = hidden.sum(dim=1, dtype=torch.float32)
        prompts = [(index, scores) for index in work.scored for scores in self._score_prompt(work, index, hidden)]
        token_ids, drawn = self._sample(work, hidden)
        self._unabsorbed.append(launched := LaunchedStep(step.id, work, row_sums, token_ids, drawn, prompts))
        return launched

    @torch.inference_mode()
    def launch_forward(self, step: pb.Step) -> tuple[Work, Tensor]:
        """The part of `launch` up to the final hidden states."""
        has_drafts = step.draft_limits or (self._unabsorbed and self._unabsorbed[-1].work.drafts)
        self._absorb(keep=0 if has_drafts else 1)
        admitted, new_blocks = self._sequences.apply_changes(step)
        self.device_state.write_blocks(new_blocks)
        if self.group.rank == 0:
            for sequence in admitted:
                self.sampler.admit(sequence, self.grammars)
        work = self._sequences.advance(step)
        return work, self._run_model(work)

    def _absorb(self, keep: int) -> None:
        """Bring the host's token ids up to date, but for the last so many steps.

        A router is at most one step ahead, so with one kept there is no wait.
        """
        while len(self._unabsorbed) > keep:
            launched = self._unabsorbed.popleft()
            self._sequences.absorb(launched.work, launched.token_ids())

    def _run_model(self, work: Work) -> Tensor:
        shape = BatchShape.of(work)
        if self.graphs is not None and (padded := self.graphs.shape_for(shape)):
            return self.graphs.replay(work, padded)
        packed = upload(shape.pack(work), np.int32, self._device)
        spans = list(zip(work.first_positions.tolist(), (work.first_positions + work.counts).tolist(), strict=True))
        has_adapters = bool(work.adapters.max() != NO_ADAPTER)
        return self._forward(self.device_state.batch(packed, shape, work.table_width, spans, has_adapters))

    def _logits(self, hidden: Tensor) -> Tensor | None:
        logits = self._model.logits(hidden)
        return None if logits is None else logits[:, : self._vocab_size]

    def _sample(self, work: Work, hidden: Tensor) -> tuple[Tensor, Scores | None]:
        """Every rank gets the token ids, and only rank 0 their scores."""
        rows = work.sampled.rows
        if not len(rows):
            return torch.empty(0, dtype=torch.int32, device=self._device), None
        if len(rows) < hidden.shape[0]:
            hidden = hidden.index_select(0, upload(rows, np.int64, self._device))
        if (logits := self._logits(hidden)) is None:
            drawn, token_ids = None, torch.zeros(len(rows), dtype=torch.int32, device=self._device)
        else:
            drawn = self.sampler.sample(logits, work, wait_for_tokens=lambda: self._absorb(keep=0))
            token_ids = drawn.token_ids
        token_ids = self.group.broadcast(token_ids)
        self.device_state.note_sampled(work.sampled.slots, token_ids)
        return token_ids, drawn

    def _score_prompt(self, work: Work, index: int, hidden: Tensor) -> Iterator[Scores]:
        """A row's logits score the token after it."""
        sequence, position = work.sequences[index], work.first_positions[index]
        following = sequence.token_ids[position + 1 : min(position + 1 + work.counts[index], sequence.prompt_tokens)]
        for first in range(0, len(following), _PROMPT_ROWS_PER_SLICE):
            targets, row = following[first : first + _PROMPT_ROWS_PER_SLICE], work.first_rows[index] + first
            # A view might not be aligned as in warm-up, and Triton would compile for that.
            if (logits := self._logits(hidden[row : row + len(targets)].clone())) is not None:
                yield self.sampler.score(logits, targets, sequence.settings.top_logprobs)
