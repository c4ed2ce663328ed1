"""Our metrics again under TGI's names, for existing dashboards. Nothing is measured twice."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import Histogram, Metric
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.registry import Collector

from phalanx_router import metrics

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
            yield _renamed(name, source, selector)
        for name, gauge in _GAUGES.items():
            yield _renamed(name, gauge, {})

        failures: defaultdict[str, float] = defaultdict(float)
        for outcome, cause in _FAILURES.items():
            failures[cause] += _sum(metrics.REQUESTS_ENDED, outcome=outcome)
        yield _counter("request_count", "", {"": _sum(metrics.REQUESTS_RECEIVED)})
        yield _counter("request_success", "", {"": _sum(metrics.REQUESTS_ENDED, outcome="ok")})
        yield _counter("request_failure", "err", failures)
        yield _counter("batch_concat", "reason", {"chunking": _sum(metrics.BATCH_ADMISSIONS)})
        for name, labels in {"count": {}, "success": {"outcome": "ok"}, "failure": {"outcome": "failed"}}.items():
            steps = {kind: _sum(metrics.STEPS_ENDED, kind=kind, **labels) for kind in ("prefill", "decode")}
            yield _counter(f"batch_inference_{name}", "method", steps)


def _renamed(name: str, source: MetricWrapperBase, selector: Mapping[str, str]) -> Metric:
    [ours] = source.collect()
    theirs = Metric(f"tgi_{name}", f"See {ours.name}.", ours.type)
    for sample in ours.samples:
        if selector.items() <= sample.labels.items():
            labels = {
                "method" if key == "kind" else key: value for key, value in sample.labels.items() if key != "phase"
            }
            theirs.add_sample(theirs.name + sample.name.removeprefix(ours.name), labels, sample.value)
    return theirs


def _sum(source: MetricWrapperBase, **labels: str) -> float:
    """A counter's total, or a histogram's count, over the series with these labels."""
    [family] = source.collect()
    counts = (sample for sample in family.samples if sample.name.endswith(("_total", "_count")))
    return sum(sample.value for sample in counts if labels.items() <= sample.labels.items())


def _counter(name: str, label: str, values: Mapping[str, float]) -> Metric:
    """Untyped, because the library would add to a counter's name the _total that TGI's do not have."""
    family = Metric(f"tgi_{name}", "A counter.", "unknown")
    for label_value, value in values.items():
        family.add_sample(family.name, {label: label_value} if label else {}, value)
    return family
