"""Tracing one step: its batch span, and its part in the decoding time of the traced requests that it serves."""

from collections.abc import Awaitable, Mapping
from contextlib import nullcontext

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from phalanx.internal import shard_pb2 as pb
from phalanx_router.engine.batch_item import BatchItem
from phalanx_router.scheduling.scheduler import Plan, Work
from phalanx_router.scheduling.sequence import Sequence
from phalanx_router.telemetry.decode_trace import DecodeTrace, StepSummary

tracer = trace.get_tracer("phalanx.router")


class StepTrace:
    """A request's prefill steps and its first decode step get a span; one per token would flood the viewer.

    A span has one parent, so the batch is a child of its first request and is linked to and from the others.
    """

    def __init__(self, replica: int, plan: Plan, step: pb.Step, items: Mapping[Sequence, BatchItem]) -> None:
        """Tells the requests that they are scheduled, and gives the step its `traceparent`."""
        self._plan = plan
        self._span: trace.Span = trace.INVALID_SPAN
        self._traced: list[tuple[Work, DecodeTrace]] = []
        spans = []
        for work in plan.work:
            item = items[work.sequence]
            if (decode := item.listener.decode_trace) is not None:
                self._traced.append((work, decode))
            if item.is_decode_traced:
                continue
            item.is_decode_traced = bool(item.num_output_tokens)
            # Running ahead, a decode step can be sent while the request is still in its prefill span.
            if item.is_decode_traced or work.first_token < item.num_prompt_tokens:
                spans.append(item.listener.on_scheduled())
        parents = [span for span in dict.fromkeys(spans) if span.is_recording()]
        if self._traced or parents:
            self._summary = StepSummary(replica, step.id, len(plan.work), sum(step.token_counts), plan.prefill_tokens)
        if parents:
            self._start_span(parents, step)

    async def wait_for(self, coming: Awaitable[pb.StepResult]) -> pb.StepResult:
        """Await the step's result. Its tokens are to be delivered afterwards, since a last one ends the decode span."""
        if not self._traced and not self._span.is_recording():
            return await coming
        admissions = self._start_decodes()
        answered: set[int] = set()
        try:
            with trace.use_span(self._span, end_on_exit=True) if self._span.is_recording() else nullcontext():
                result = await coming
            answered.update(result.admissions)
            for admission, draft in result.drafts.items():
                if decode := admissions.get(admission):
                    decode.on_draft(draft.guessed, draft.right)
            return result
        finally:
            with_token = {decode for admission, decode in admissions.items() if admission in answered}
            for decode in set(admissions.values()):
                decode.on_step_ended(self._summary.replica, decode in with_token)

    def abandon(self) -> None:
        """For a step whose shards have failed. The one that was being awaited has ended with the error."""
        if self._span.is_recording():
            self._span.end()

    def _start_decodes(self) -> dict[int, DecodeTrace]:
        """Returns those that are still in the batch, by admission."""
        prefills, tokens = set(), self._plan.prefill_tokens
        for work in reversed(self._plan.work):  # prompts come last in a plan
            if tokens <= 0:
                break
            prefills.add(work.admission)
            tokens -= work.num_tokens
        admissions: dict[int, DecodeTrace] = {}
        own_tokens: dict[DecodeTrace, int] = {}
        for work, decode in self._traced:
            if work.sequence.admission == work.admission:
                admissions[work.admission] = decode
                own_tokens[decode] = own_tokens.get(decode, 0) + work.num_tokens * (work.admission in prefills)
        for decode, count in own_tokens.items():
            decode.on_step_started(self._summary, self._span.get_span_context(), count)
        return admissions

    def _start_span(self, parents: list[trace.Span], step: pb.Step) -> None:
        links = [trace.Link(parent.get_span_context()) for parent in parents]
        first, attributes = trace.set_span_in_context(parents[0]), self._summary.span_attributes()
        self._span = tracer.start_span("batch", first, attributes=attributes, links=links)
        for parent in parents[1:]:
            parent.add_link(self._span.get_span_context())
        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier, trace.set_span_in_context(self._span))
        step.traceparent = carrier.get("traceparent", "")
