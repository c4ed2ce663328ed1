"""A step that has been queued on the device, and collecting its result.

Collecting changes no state of the runner, so one thread may do it while another launches the next step.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.execution.sequence import Ints, StepWork
from phalanx_shard.execution.transfers import Readback
from phalanx_shard.sampling.sampler import Scores

NOT_FINITE = "the model's output was not finite"

_Logprobs = Sequence[NDArray[Any]]  # the kernels' Logprobs, read back


class PooledRows(NamedTuple):
    values: Tensor
    counts: Ints  # of each pooled sequence's rows


class LaunchedStep:
    def __init__(
        self,
        step_id: int,
        work: StepWork,
        row_sums: Tensor,
        token_ids: Tensor,
        drawn: Scores | None,
        prompts: Sequence[tuple[int, Scores]],
        pooled: PooledRows | None = None,
    ) -> None:
        """A row's sum of hidden states shows whether they are finite. `prompts` go by a sequence's index."""
        self.work, self._step_id = work, step_id
        # No tensor is kept, so the device's memory is free for the next step.
        self._prompts = [(index, scores.top_ns) for index, scores in prompts]
        self._top_ns = None if drawn is None else drawn.top_ns
        self._errors = {} if drawn is None else drawn.errors
        scored = [scores for _, scores in prompts] + ([] if drawn is None else [drawn])
        self._pooled_counts = None if pooled is None else pooled.counts
        rest = [tensor for each in scored for tensor in each.logprobs] + ([] if pooled is None else [pooled.values])
        self._readback = Readback([token_ids, row_sums, *rest])

    def token_ids(self) -> NDArray[np.int32]:
        """By sampled row. Waits for the step."""
        return self._readback.wait()[0]

    def collect(self) -> pb.StepResult:
        """Waits for the step."""
        token_ids, row_sums, *rest = self._readback.wait()
        work, result = self.work, pb.StepResult(step_id=self._step_id, finite=True)
        if self._pooled_counts is not None:
            for index, values in zip(work.pooled, np.split(rest.pop(), self._pooled_counts.cumsum()), strict=False):
                result.pooled[work.admissions[index]] = values.tobytes()
                if not np.isfinite(values).all():
                    _fail_not_finite(result, work.admissions[index])
        arrays = iter(rest)
        if len(rows := _not_finite(row_sums)):
            for index in set(work.first_rows[1:].searchsorted(rows, side="right").tolist()):
                _fail_not_finite(result, work.admissions[index])
        for index, top_ns in self._prompts:
            _report_prompt(result, work.admissions[index], list(islice(arrays, 3)), top_ns[0])
        is_kept, right = work.accepted(token_ids)
        for index, count in right.items():
            result.drafts[work.admissions[index]].CopyFrom(pb.Draft(guessed=len(work.drafts[index]), right=count))
        if self._top_ns is not None:
            self._report_tokens(result, token_ids, list(arrays), self._top_ns, is_kept)
        return result

    def _report_tokens(
        self,
        result: pb.StepResult,
        token_ids: NDArray[np.int32],
        logprobs: _Logprobs,
        top_ns: NDArray[np.int64],
        is_kept: NDArray[np.bool_],
    ) -> None:
        admissions = np.array(self.work.admissions, np.uint64)[self.work.sampled.owners]
        for row in _not_finite(logprobs[0]):
            if is_kept[row]:
                _fail_not_finite(result, int(admissions[row]))
        result.errors.update({int(admissions[row]): error for row, error in self._errors.items() if is_kept[row]})
        if result.errors:
            is_kept &= ~np.isin(admissions, np.array(list(result.errors), np.uint64))
        rows = is_kept.nonzero()[0]
        result.admissions.extend(admissions[rows].tolist())
        result.token_ids.extend(token_ids[rows].tolist())
        result.logprobs.extend(logprobs[0][rows].tolist())
        for place in top_ns[rows].nonzero()[0].tolist():
            result.alternatives[place].CopyFrom(_alternatives(logprobs, rows[place], top_ns[rows[place]]))


def _not_finite(values: NDArray[np.float32]) -> NDArray[np.intp]:
    return (~np.isfinite(values)).nonzero()[0]


def _fail_not_finite(result: pb.StepResult, admission: int) -> None:
    result.errors[admission], result.finite = NOT_FINITE, False


def _report_prompt(result: pb.StepResult, admission: int, logprobs: _Logprobs, top_n: int) -> None:
    if len(_not_finite(logprobs[0])):
        _fail_not_finite(result, admission)
    reported = result.prompt_logprobs[admission]
    reported.logprobs.extend(logprobs[0].tolist())
    if top_n:
        reported.alternatives.extend(_alternatives(logprobs, row, top_n) for row in range(len(logprobs[0])))


def _alternatives(logprobs: _Logprobs, row: int, top_n: int) -> pb.Alternatives:
    _, top_ids, top = logprobs
    possible = [logprob for logprob in top[row, :top_n].tolist() if logprob > -math.inf]
    return pb.Alternatives(token_ids=top_ids[row, : len(possible)].tolist(), logprobs=possible)
