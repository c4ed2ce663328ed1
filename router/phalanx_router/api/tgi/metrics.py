"""Our metrics again under TGI's names, for existing dashboards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import Histogram, Metric
from prometheus_client.registry import Collector

from phalanx_router.api.common.metric_aliases import Labels, renamed, total
from phalanx_router.telemetry import metrics

_FAILURES = {"invalid": "validation", "unknown_model": "validation", "overloaded": "overloaded"}
_FAILURES |= {"cancelled": "dropped", "unavailable": "incomplete", "failed": "generation"}

# TGI's name: our metric, and the label values that select its part.
_HISTOGRAMS: dict[str, tuple[Histogram, dict[str, str]]] = {
    "request_duration": (metrics.REQUEST_SECONDS, {}),
    "request_validation_duration": (metrics.PHASE_SECONDS, {"phase": "validate"}),
    "request_queue_duration": (metrics.PHASE_SECONDS, {"phase": "queue"}),
    "request_inference_duration": (metrics.INFERENCE_SECONDS, {}),
    "request_mean_time_per_token_duration": (metrics.TOKEN_SECONDS, {}),
    "request_input_length": (metrics.REQUEST_INPUT_TOKENS, {}),
    "request_generated_tokens": (metrics.REQUEST_OUTPUT_TOKENS, {}),
    "request_max_new_tokens": (metrics.REQUEST_MAX_NEW_TOKENS, {}),
    "request_skipped_tokens": (metrics.ACCEPTED_DRAFT_TOKENS, {}),
    "batch_next_size": (metrics.BATCH_ADMISSIONS, {}),
    "batch_inference_duration": (metrics.STEP_SECONDS, {}),
    "batch_concat_duration": (metrics.STEP_PHASE_SECONDS, {"phase": "plan"}),
    "batch_forward_duration": (metrics.STEP_PHASE_SECONDS, {"phase": "run"}),
    "batch_decode_duration": (metrics.STEP_PHASE_SECONDS, {"phase": "deliver"}),
    "batch_filter_duration": (metrics.STEP_PHASE_SECONDS, {"phase": "release"}),
}
_GAUGES = {
    "queue_size": metrics.QUEUED_SEQUENCES,
    "batch_current_size": metrics.RUNNING_SEQUENCES,
    "batch_current_max_tokens": metrics.RUNNING_TOKEN_LIMIT,
}


class TgiMetrics(Collector):
    def collect(self) -> Iterator[Metric]:
        for name, (source, selector) in _HISTOGRAMS.items():
            yield renamed(f"tgi_{name}", source, selector, _relabel)
        for name, gauge in _GAUGES.items():
            yield renamed(f"tgi_{name}", gauge, {}, _relabel)

        failures: defaultdict[str, float] = defaultdict(float)
        for outcome, cause in _FAILURES.items():
            failures[cause] += total(metrics.REQUESTS_ENDED, outcome=outcome)
        yield _counter("request_count", "", {"": total(metrics.REQUESTS_RECEIVED)})
        yield _counter("request_success", "", {"": total(metrics.REQUESTS_ENDED, outcome="ok")})
        yield _counter("request_failure", "err", failures)
        yield _counter("batch_concat", "reason", {"chunking": total(metrics.BATCH_ADMISSIONS)})
        for name, labels in {"count": {}, "success": {"outcome": "ok"}, "failure": {"outcome": "failed"}}.items():
            steps = {kind: total(metrics.STEPS_ENDED, kind=kind, **labels) for kind in ("prefill", "decode")}
            yield _counter(f"batch_inference_{name}", "method", steps)


def _relabel(labels: Labels) -> Labels:
    return {"method" if key == "kind" else key: value for key, value in labels.items()}


def _counter(name: str, label: str, values: Mapping[str, float]) -> Metric:
    """Untyped, because the library would add to a counter's name the _total that TGI's do not have."""
    family = Metric(f"tgi_{name}", "A counter.", "unknown")
    for label_value, value in values.items():
        family.add_sample(family.name, {label: label_value} if label else {}, value)
    return family
