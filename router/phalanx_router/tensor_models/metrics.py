"""Metrics of tensor models. Labels come from the repository's directories, never from a request."""

import collections

from prometheus_client import Counter, Gauge, Histogram

from phalanx_router.errors import OUTCOMES
from phalanx_router.telemetry.metrics import COUNT_BUCKETS, SECONDS_BUCKETS

_VERSION = ("model", "version")


def _seconds(name: str, meaning: str) -> Histogram:
    return Histogram(f"phalanx_tensor_{name}_seconds", meaning, _VERSION, buckets=(2.5e-4, 5e-4, *SECONDS_BUCKETS))


REQUESTS = Counter("phalanx_tensor_requests", "Requests to a version, by how they ended.", [*_VERSION, "outcome"])
REQUEST_SECONDS = _seconds("request", "From a successful request's arrival to its end.")
QUEUE_SECONDS = _seconds("queue", "From queueing until the first batch that a request ran in.")
COMPUTE_SECONDS = _seconds("compute", "Time in the model, per batch.")
BATCH_ROWS = Histogram("phalanx_tensor_batch_rows", "Rows per batch.", _VERSION, buckets=COUNT_BUCKETS[:13])
QUEUED = Gauge("phalanx_tensor_queued_requests", "Requests waiting for a batch.", _VERSION)
RESTARTS = Counter("phalanx_tensor_worker_restarts", "Restarts of a version's worker.", _VERSION)
DEFAULT_VERSION = Gauge("phalanx_tensor_default_version", "What a request without a version gets; -1: none.", ["model"])
ERRORS = Gauge("phalanx_tensor_model_errors", "Errors that a model's status shows now.", ["model"])

_users: collections.Counter[tuple[str, str]] = collections.Counter()


class VersionMetrics:
    """A version that is reloaded shares its series with the one that it replaces. They go with the last."""

    def __init__(self, model: str, number: int) -> None:
        self._labels = labels = (model, str(number))
        _users[labels] += 1
        self.request_seconds, self.queue_seconds = REQUEST_SECONDS.labels(*labels), QUEUE_SECONDS.labels(*labels)
        self.compute_seconds, self.batch_rows = COMPUTE_SECONDS.labels(*labels), BATCH_ROWS.labels(*labels)
        self.queued, self.restarts = QUEUED.labels(*labels), RESTARTS.labels(*labels)
        self.requests = {outcome: REQUESTS.labels(*labels, outcome) for outcome in OUTCOMES}

    def close(self) -> None:
        _users[self._labels] -= 1
        if not _users[self._labels]:
            del _users[self._labels]
            for metric in (REQUEST_SECONDS, QUEUE_SECONDS, COMPUTE_SECONDS, BATCH_ROWS, QUEUED, RESTARTS):
                metric.remove(*self._labels)
            for outcome in self.requests:
                REQUESTS.remove(*self._labels, outcome)
