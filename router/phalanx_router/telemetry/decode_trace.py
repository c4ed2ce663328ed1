"""Where a traced request's decoding time went: totals on its decode span, and a span for each of its longest gaps.

From its first token on, a request is always waiting for one thing, and time is charged to that. So the totals add up
to the span's length, also if it ends in the middle of a step.
"""

import heapq
import time
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from opentelemetry import trace

tracer = trace.get_tracer("phalanx.router")

LONGEST_GAPS = 3


class WaitCause(IntEnum):
    """While a request has steps on several replicas, the highest counts."""

    BETWEEN_STEPS = 0  # the router's own work, a liveness probe, or a further choice's wait in the queue
    PREEMPTED = 1
    RECOVERY = 2
    DECODE_ONLY = 3
    SHARED_PREFILL = 4  # a step that also computed other requests' prompts
    OWN_PREFILL = 5  # computing its own tokens again, or a further choice's prompt


class StepSummary(NamedTuple):
    replica: int
    step: int
    sequences: int
    tokens: int
    prefill_tokens: int

    def span_attributes(self) -> dict[str, int]:
        return {f"phalanx.batch.{name}": value for name, value in self._asdict().items()}


class _Running(NamedTuple):
    cause: WaitCause
    step: StepSummary
    batch: trace.SpanContext  # invalid if the step has no span


@dataclass(order=True, slots=True)
class _Gap:
    """The wait for one token. Times are in nanoseconds."""

    length: int
    start: int
    causes: Counter[WaitCause] = field(default_factory=Counter, compare=False)
    longest_step: tuple[int, _Running] | None = field(default=None, compare=False)


class DecodeTrace:
    """It hears of a request's steps from the start, and ignores what comes before `begin` or after `end`."""

    def __init__(self) -> None:
        self._span: trace.Span | None = None
        self._gap = _Gap(0, 0)
        self._longest: list[_Gap] = []  # a heap
        self._running: dict[int, _Running] = {}  # by replica
        self._idle_cause = WaitCause.BETWEEN_STEPS
        self._nanoseconds: Counter[WaitCause] = Counter()
        self._steps: Counter[WaitCause] = Counter()
        self._sequences = self._max_sequences = self._shared_prefill_tokens = 0
        self._preemptions = self._draft_tokens = self._accepted_draft_tokens = 0

    def begin(self, span: trace.Span) -> None:
        self._span, self._gap = span, _Gap(0, time.time_ns())

    def on_step_started(self, step: StepSummary, batch: trace.SpanContext, own_prefill_tokens: int) -> None:
        if self._span is None:
            return
        self._charge()
        shared = step.prefill_tokens - own_prefill_tokens
        cause = WaitCause.SHARED_PREFILL if shared else WaitCause.DECODE_ONLY
        if own_prefill_tokens:
            cause, self._idle_cause = WaitCause.OWN_PREFILL, WaitCause.BETWEEN_STEPS
        self._running[step.replica] = _Running(cause, step, batch)
        self._steps[cause] += 1
        self._sequences += step.sequences
        self._max_sequences = max(self._max_sequences, step.sequences)
        self._shared_prefill_tokens += shared

    def on_step_ended(self, replica: int, has_token: bool) -> None:
        if self._span is None:
            return
        self._charge()
        self._running.pop(replica, None)
        if has_token:
            self._close_gap()

    def on_draft(self, guessed_tokens: int, right_tokens: int) -> None:
        self._draft_tokens += guessed_tokens
        self._accepted_draft_tokens += right_tokens

    def on_left_batch(self, cause: WaitCause) -> None:
        if self._span is not None:
            self._charge()
            self._idle_cause = cause
            self._preemptions += cause is WaitCause.PREEMPTED

    def end(self, is_finished: bool) -> None:
        """A caller who gave up was waiting for a token, and that last gap may be the reason."""
        if (span := self._span) is None:
            return
        self._charge()
        if not is_finished:
            self._close_gap()
        self._span = None
        steps = self._steps.total()
        totals = {
            "steps": steps,
            "shared_prefill_steps": self._steps[WaitCause.SHARED_PREFILL],
            "shared_prefill_tokens": self._shared_prefill_tokens,
            "mean_batch_sequences": round(self._sequences / max(steps, 1), 2),
            "max_batch_sequences": self._max_sequences,
            "preemptions": self._preemptions,
            "draft_tokens": self._draft_tokens,
            "accepted_draft_tokens": self._accepted_draft_tokens,
            "longest_gap_seconds": _seconds(max((gap.length for gap in self._longest), default=0)),
            **{f"seconds.{cause.name.lower()}": _seconds(self._nanoseconds[cause]) for cause in WaitCause},
        }
        span.set_attributes({f"phalanx.decode.{name}": value for name, value in totals.items()})
        for gap in sorted(self._longest, reverse=True):
            _report(gap, span)

    def _charge(self) -> None:
        """Charge the time since the last call to what the request has been waiting for."""
        gap = self._gap
        elapsed = max(0, time.time_ns() - gap.start - gap.length)  # on the spans' clock, which can be set back
        running = max(self._running.values(), default=None)
        cause = running.cause if running else self._idle_cause
        gap.length += elapsed
        gap.causes[cause] += elapsed
        self._nanoseconds[cause] += elapsed
        if running and (gap.longest_step is None or elapsed > gap.longest_step[0]):
            gap.longest_step = elapsed, running

    def _close_gap(self) -> None:
        keep = heapq.heappush if len(self._longest) < LONGEST_GAPS else heapq.heappushpop
        keep(self._longest, self._gap)
        self._gap = _Gap(0, self._gap.start + self._gap.length)


def _report(gap: _Gap, decode: trace.Span) -> None:
    """Most decode steps have no span to link to, so the gap's own span describes its longest step."""
    cause = gap.causes.most_common(1)[0][0].name.lower()
    span = tracer.start_span(f"gap {cause}", trace.set_span_in_context(decode), start_time=gap.start)
    attributes: dict[str, str | float] = {"phalanx.gap.cause": cause, "phalanx.gap.seconds": _seconds(gap.length)}
    span.set_attributes(attributes)
    if gap.longest_step is not None:
        _, (_, step, batch) = gap.longest_step
        span.set_attributes(step.span_attributes())
        if batch.is_valid:
            span.add_link(batch)
            decode.add_link(batch, attributes)
    span.end(gap.start + gap.length)


def _seconds(nanoseconds: int) -> float:
    return round(nanoseconds / 1e9, 6)
