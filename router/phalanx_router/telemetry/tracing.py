"""What a request leaves behind: spans, metrics and one log line. None of them holds any of its text."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from opentelemetry import context, propagate, trace

from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.types import Chat, GenerationInput, Timings, Usage
from phalanx_router.errors import CallerLeftError, RequestError
from phalanx_router.telemetry import metrics

logger = logging.getLogger("phalanx_router.request")
tracer = trace.get_tracer("phalanx.router")

OK, CANCELLED = "ok", CallerLeftError.outcome


def begin_request(request_id: str, api: str, headers: Mapping[str, str]) -> trace.Span:
    metrics.REQUESTS_RECEIVED.labels(api).inc()
    metrics.REQUESTS_IN_FLIGHT.inc()
    attributes = {"gen_ai.provider.name": "phalanx", "gen_ai.response.id": request_id, "phalanx.api": api}
    return tracer.start_span(
        "request", propagate.extract(headers, context.Context()), trace.SpanKind.SERVER, attributes
    )


def outcome_of(error: Exception) -> str:
    return error.outcome if isinstance(error, RequestError) else RequestError.outcome


def end_request(
    span: trace.Span,
    request_id: str,
    api: str,
    outcome: str,
    seconds: float,
    log_fields: Mapping[str, Any],
    log_level: int = logging.INFO,
) -> None:
    metrics.REQUESTS_ENDED.labels(api, outcome).inc()
    metrics.REQUESTS_IN_FLIGHT.dec()
    span.set_attribute("phalanx.outcome", outcome)
    if outcome not in (OK, CANCELLED):
        span.set_attribute("error.type", outcome)
    span.set_status({OK: trace.StatusCode.OK, CANCELLED: trace.StatusCode.UNSET}.get(outcome, trace.StatusCode.ERROR))
    span.end()

    fields = {"request_id": request_id, "api": api, "outcome": outcome, **log_fields}
    if trace_id := span.get_span_context().trace_id:
        fields["trace_id"] = trace.format_trace_id(trace_id)
    logger.log(log_level, "request ended", extra={**fields, "seconds": round(seconds, 4)})


class RequestTrace:
    """Begins when the request arrives, in the phase "validate"."""

    def __init__(self, request_id: str, api: str, headers: Mapping[str, str]) -> None:
        self.timings = Timings()
        self._request_id, self._api = request_id, api
        self._span = begin_request(request_id, api, headers)
        self.phase: str | None = None
        self.phase_span: trace.Span = trace.INVALID_SPAN
        self.replay_span: trace.Span | None = None
        self._phase_started = 0.0
        self.enter("validate")

    def enter(self, phase: str | None) -> None:
        """End the current phase and start the next, if there is one."""
        now = time.perf_counter()
        if self.phase is not None:
            setattr(self.timings, self.phase, now - self._phase_started)
            self.phase_span.end()
        if phase is not None:
            self.phase_span = tracer.start_span(phase, trace.set_span_in_context(self._span))
        if phase == "decode":
            metrics.FIRST_TOKEN_SECONDS.observe(self.timings.total)
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", self.timings.total)
        self.phase, self._phase_started = phase, now

    def note(self, event: str) -> None:
        self._span.add_event(event)

    def begin_replay(self, cause: str) -> None:
        """The span lasts until the request's next token, through however many failures."""
        if self.replay_span is None:
            self.replay_span = tracer.start_span("replay", trace.set_span_in_context(self._span))
        self.replay_span.set_attribute("phalanx.replay.cause", cause)

    def end_replay(self) -> None:
        if self.replay_span is not None:
            self.replay_span.end()
            self.replay_span = None

    def describe(self, model: str, request: GenerationInput, choices: Sequence[Choice]) -> None:
        if not self._span.is_recording():
            return
        sampling = choices[0].valid.sampling
        attributes: dict[str, Any] = {
            "operation.name": "chat" if isinstance(request.prompts[0], Chat) else "text_completion",
            "request.model": model,
            "response.model": model,
            "request.max_tokens": choices[0].valid.max_new_tokens,
            "request.choice.count": len(choices),
            "request.stream": request.stream,
        }
        if sampling.temperature:  # OTLP's integers are signed
            attributes["request.seed"] = sampling.seed if sampling.seed < 2**63 else sampling.seed - 2**64
        self._span.set_attributes({f"gen_ai.{name}": value for name, value in attributes.items()})
        # A caller's top_k has no upper limit, and the one that is applied fits an attribute.
        self._span.set_attributes(replace(request.sampling, top_k=sampling.top_k).span_attributes())

    def end(self, outcome: str, usage: Usage, choices: Sequence[Choice]) -> None:
        self.end_replay()
        self.enter(None)
        self._count(outcome, usage, choices)
        reasons = [choice.finish_reason.value for choice in choices if choice.finish_reason]
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": reasons,
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
            }
        )
        end_request(self._span, self._request_id, self._api, outcome, self.timings.total, usage._asdict())

    def _count(self, outcome: str, usage: Usage, choices: Sequence[Choice]) -> None:
        metrics.INPUT_TOKENS.inc(usage.input_tokens)
        metrics.CACHED_INPUT_TOKENS.inc(usage.cached_input_tokens)
        if outcome != OK:
            return
        metrics.REQUEST_SECONDS.observe(self.timings.total)
        for phase, seconds in asdict(self.timings).items():
            metrics.PHASE_SECONDS.labels(phase).observe(seconds)
        metrics.INFERENCE_SECONDS.observe(self.timings.prefill + self.timings.decode)
        metrics.INPUT_TOKEN_SECONDS.observe(self.timings.prefill / usage.input_tokens)
        metrics.REQUEST_MAX_NEW_TOKENS.observe(choices[0].valid.max_new_tokens)
        metrics.REQUEST_INPUT_TOKENS.observe(usage.input_tokens)
        metrics.REQUEST_OUTPUT_TOKENS.observe(usage.output_tokens)
        if (longest := max(choice.num_output_tokens for choice in choices)) > 1:
            metrics.TOKEN_SECONDS.observe(self.timings.decode / (longest - 1))
