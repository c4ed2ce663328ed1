"""Our metrics again under JetStream's names, for existing dashboards and autoscalers."""

import socket
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.registry import Collector

from phalanx_router.api.common.metric_aliases import Labels, renamed, total
from phalanx_router.telemetry import metrics

_SERVER = {"id": socket.gethostname()}
_ENGINE = {**_SERVER, "idx": "0"}  # JetStream numbers its engines

# JetStream's name: our metric, and the label values that select its part.
_RENAMED: dict[str, tuple[MetricWrapperBase, Labels]] = {
    "jetstream_prefill_backlog_size": (metrics.QUEUED_SEQUENCES, {}),
    "num_requests_waiting": (metrics.QUEUED_SEQUENCES, {}),
    "jetstream_model_load_time": (metrics.START_SECONDS, {}),
    "jetstream_server_startup_latency": (metrics.START_SECONDS, {}),
    "jetstream_queue_duration": (metrics.PHASE_SECONDS, {"phase": "queue"}),
    "jetstream_wait_time_per_request": (metrics.PHASE_SECONDS, {"phase": "queue"}),
    "jetstream_request_input_length": (metrics.REQUEST_INPUT_TOKENS, {}),
    "jetstream_request_output_length": (metrics.REQUEST_OUTPUT_TOKENS, {}),
    "jetstream_time_to_first_token": (metrics.FIRST_TOKEN_SECONDS, {}),
    "jetstream_time_per_output_token": (metrics.TOKEN_SECONDS, {}),
    "jetstream_time_per_prefill_token": (metrics.INPUT_TOKEN_SECONDS, {}),
    "jetstream_time_per_request": (metrics.REQUEST_SECONDS, {}),
}


class JetStreamMetrics(Collector):
    def collect(self) -> Iterator[Metric]:
        for name, (source, selector) in _RENAMED.items():
            yield renamed(name, source, selector, lambda labels: labels | _SERVER)

        successes = Metric("jetstream_request_success_count", "Requests that succeeded.", "counter")
        successes.add_sample(f"{successes.name}_total", _SERVER, total(metrics.REQUESTS_ENDED, outcome="ok"))
        yield successes
        # Both wholes are 0 while the model loads.
        slots = total(metrics.RUNNING_SEQUENCES) / (total(metrics.MAX_RUNNING_SEQUENCES) or 1)
        cache = total(metrics.CACHE_BLOCKS, state="held") / (total(metrics.CACHE_BLOCKS) or 1)
        yield _gauge("jetstream_slots_used_percentage", "How full the batch is, from 0 to 1.", _ENGINE, slots)
        yield _gauge("kv_cache_utilization_perc", "The KV cache in use, from 0 to 100.", _SERVER, 100 * cache)
        for stage in ("transfer", "generate"):
            yield _gauge(f"jetstream_{stage}_backlog_size", "Nothing waits between prefill and decode.", _ENGINE, 0)


def _gauge(name: str, meaning: str, labels: Labels, value: float) -> Metric:
    family = Metric(name, meaning, "gauge")
    family.add_sample(name, labels, value)
    return family
