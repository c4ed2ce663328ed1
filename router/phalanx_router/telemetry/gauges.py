"""The metrics that are read off the engines when someone asks for them."""

from collections.abc import Callable
from functools import partial

from prometheus_client import Gauge

from phalanx_router.engine.engine import Engine
from phalanx_router.scheduling.scheduler import Scheduler
from phalanx_router.telemetry import metrics


def watch_engines(engines: list[Engine]) -> None:
    summed: dict[Gauge, Callable[[Scheduler], int]] = {
        metrics.QUEUED_SEQUENCES: lambda scheduler: len(scheduler.waiting),
        metrics.RUNNING_SEQUENCES: lambda scheduler: len(scheduler.running),
        metrics.MAX_RUNNING_SEQUENCES: lambda scheduler: scheduler.policy.max_batch_size,
        metrics.RUNNING_TOKEN_LIMIT: lambda scheduler: sum(sequence.max_tokens for sequence in scheduler.running),
        metrics.CACHE_BLOCKS.labels("held"): lambda scheduler: scheduler.pool.num_held,
        metrics.CACHE_BLOCKS.labels("idle"): lambda scheduler: scheduler.pool.num_idle,
        metrics.CACHE_BLOCKS.labels("free"): lambda scheduler: scheduler.pool.num_available - scheduler.pool.num_idle,
    }
    for gauge, read in summed.items():
        gauge.set_function(partial(_total, read, engines))
    metrics.PROBE_AGE.set_function(partial(_probe_age_seconds, engines))
    for part in ("kernels", "graphs"):
        metrics.FALLBACK.labels(part).set_function(partial(_has_fallen_back, part, engines))
    for number, engine in enumerate(engines):
        metrics.REPLICA_UP.labels(number).set_function(partial(getattr, engine, "is_up"))
        metrics.REPLICA_SEQUENCES.labels(number).set_function(partial(getattr, engine.scheduler, "num_sequences"))


def _total(read: Callable[[Scheduler], int], engines: list[Engine]) -> int:
    return sum(read(engine.scheduler) for engine in engines)


def _probe_age_seconds(engines: list[Engine]) -> float:
    """A replica that is idle or down runs no probes, and must not make a busy one look stuck."""
    busy = [engine for engine in engines if engine.scheduler.running]
    return (max if busy else min)(engine.liveness.probe_age_seconds for engine in busy or engines)


def _has_fallen_back(part: str, engines: list[Engine]) -> bool:
    return any(engine.is_up and part in engine.shards.info.fallbacks for engine in engines)
