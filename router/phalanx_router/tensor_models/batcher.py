"""Dynamic batching for one version: merging requests along their first axis, and splitting the results.

The queue outlives the worker. What was running when a worker was lost is run again on the next, each request alone,
so that one which crashes the model is found out and the others are answered.
"""

import asyncio
import hashlib
import logging
import time
from collections import deque
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from phalanx.internal.tensors import Arrays
from phalanx_router.errors import DroppedError, GenerationError, OverloadedError, RequestError, UnavailableError
from phalanx_router.lifecycle.quarantine import Quarantine
from phalanx_router.tensor_models.config import TensorModelConfig
from phalanx_router.tensor_models.metrics import VersionMetrics
from phalanx_router.tensor_models.worker_client import TensorWorkerClient

logger = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 1 << 30
_MAX_BATCH_BYTES = 64 << 20  # merging copies them, and the router does nothing else meanwhile
_CRASHES_ALONE = 2  # the first may have been anybody's doing


@dataclass(eq=False, slots=True)
class Job:
    """Cancelling its result takes it out of the queue."""

    inputs: Arrays
    output_names: Collection[str]  # empty for all
    num_bytes: int
    result: asyncio.Future[Arrays]
    queued_at: float
    rows: int
    kind: Hashable  # jobs merge if theirs are equal; None runs alone
    started_at: float | None = None
    crashes_alone: int = 0

    def fail(self, error: RequestError) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class Batcher:
    def __init__(self, label: str, config: TensorModelConfig, max_rows: int, metrics: VersionMetrics) -> None:
        self.max_rows = max_rows  # 0 if nothing is merged
        self._label, self._config, self._metrics = label, config, metrics
        self._queue: dict[Job, None] = {}  # oldest first
        self._queued_bytes = 0
        self._retries: deque[Job] = deque()
        self._running: list[Job] = []
        self._arrived = asyncio.Event()
        self._quarantine = Quarantine("the model's worker")
        self._end_cause: str | None = None
        # What queued up for a new worker is never dropped, nor is the time that it takes held against what follows.
        self._resumed_at = self._excused_until = 0.0

    def add(self, inputs: Arrays, output_names: Collection[str], num_bytes: int) -> Job:
        if self._end_cause is not None:
            raise UnavailableError(self._end_cause)
        if refusal := self._quarantine.refusal("inputs", num_bytes, lambda: _digest(inputs, output_names)):
            raise refusal
        if len(self._queue) >= (most := self._config.max_queue_size):
            raise OverloadedError(f"{self._label} is at its limit of {most} queued requests (max_queue_size)")
        if self._queue and self._queued_bytes + num_bytes > MAX_QUEUED_BYTES:
            raise OverloadedError(f"{self._label} is at its limit of {MAX_QUEUED_BYTES} queued bytes")
        firsts = {array.shape[0] if array.ndim else 0 for array in inputs.values()}
        rows = firsts.pop() if len(firsts) == 1 else 0
        kind = frozenset([(name, array.dtype, array.shape[1:]) for name, array in inputs.items()]) if rows else None
        result = asyncio.get_running_loop().create_future()
        job = Job(inputs, output_names, num_bytes, result, time.monotonic(), rows or 1, kind)
        self._queue[job] = None
        self._queued_bytes += num_bytes
        self._metrics.queued.inc()
        self._arrived.set()
        return job

    def remove(self, job: Job) -> None:
        if job in self._queue:
            del self._queue[job]
            self._queued_bytes -= job.num_bytes
            self._metrics.queued.dec()

    async def run(self, worker: TensorWorkerClient) -> None:
        """Raises WorkerLostError if the worker is lost in the middle of a batch."""
        self._resumed_at = time.monotonic()
        while True:
            self._running = await self._next_batch()
            await self._run_batch(worker, self._running)
            self._running = []

    def note_crash(self, cause: str) -> bool:
        """Once `run` has ended. Says whether a batch was running, which may then be what caused it."""
        jobs, self._running = self._running, []
        if len(jobs) == 1:
            jobs[0].crashes_alone += 1
            if jobs[0].crashes_alone == _CRASHES_ALONE:
                self._quarantine.add(jobs[0].num_bytes, _digest(jobs[0].inputs, jobs[0].output_names))
                jobs[0].fail(GenerationError(f"this request brought down the model's worker each time: {cause}"))
        self._retries.extendleft(reversed(jobs))
        return bool(jobs)

    def end(self, cause: str) -> None:
        self._end_cause = cause
        for job in (*self._running, *self._retries, *self._queue):
            self.remove(job)
            job.fail(UnavailableError(cause))

    async def _next_batch(self) -> list[Job]:
        while self._retries:
            if not (job := self._retries.popleft()).result.done():
                return [job]
        was_idle = False
        while True:
            self._drop_stale()
            self._arrived.clear()
            if not self._queue:
                await self._arrived.wait()
                was_idle = True
                continue
            jobs, is_full = self._mergeable()
            wait_seconds = jobs[0].queued_at + self._config.max_wait_ms / 1000 - time.monotonic()
            if was_idle or is_full or wait_seconds <= 0:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await self._arrived.wait()
        now = time.monotonic()
        if jobs[0].queued_at < self._resumed_at:
            self._excused_until = float("inf")
        for job in jobs:
            self.remove(job)
            job.started_at = now
            self._metrics.queue_seconds.observe(now - job.queued_at)
        return jobs

    def _drop_stale(self) -> None:
        now, limit_ms = time.monotonic(), self._config.max_queue_ms
        self._excused_until = min(self._excused_until, now)
        while job := next(iter(self._queue), None):
            waited_ms = 1000 * (now - max(job.queued_at, self._excused_until))
            if not job.result.done() and (waited_ms <= limit_ms or job.queued_at < self._resumed_at):
                return
            self.remove(job)
            job.fail(DroppedError(f"the request waited more than {limit_ms:g} ms for {self._label} (max_queue_ms)"))

    def _mergeable(self) -> tuple[list[Job], bool]:
        """The oldest job and those that go with it, and whether waiting for more would be no use."""
        waiting = iter(self._queue)
        first = next(waiting)
        jobs, rows, num_bytes = [first], first.rows, first.num_bytes
        if first.kind is None:
            return jobs, True
        for job in waiting:
            if job.kind == first.kind and not job.result.done():
                if rows + job.rows > self.max_rows or num_bytes + job.num_bytes > _MAX_BATCH_BYTES:
                    return jobs, True
                jobs.append(job)
                rows, num_bytes = rows + job.rows, num_bytes + job.num_bytes
        # Other kinds that are ready should not stand still while this one waits.
        return jobs, rows >= self.max_rows or len(jobs) < len(self._queue)

    async def _run_batch(self, worker: TensorWorkerClient, jobs: list[Job]) -> None:
        rows, inputs, is_merged = sum([job.rows for job in jobs]), jobs[0].inputs, len(jobs) > 1
        if is_merged:
            inputs = {name: np.concatenate([job.inputs[name] for job in jobs]) for name in inputs}
        wants_all = not all(job.output_names for job in jobs)
        try:
            outputs = await worker.run(inputs, () if wants_all else {n for job in jobs for n in job.output_names})
        except RequestError as error:
            if is_merged:
                self._retries.extend(jobs)
            else:
                jobs[0].fail(error)
            return
        self._metrics.batch_rows.observe(rows)
        self._metrics.compute_seconds.observe(worker.compute_seconds)
        if is_merged and (strays := [name for name, array in outputs.items() if array.shape[:1] != (rows,)]):
            logger.warning(f"{self._label} no longer merges requests: `{strays[0]}` has no row for each input row")
            self.max_rows = 0
            self._retries.extend(jobs)
            return
        start = 0
        for job in jobs:
            if not job.result.done():
                own = slice(start, start + job.rows)
                job.result.set_result({name: array[own] for name, array in outputs.items()} if is_merged else outputs)
            start += job.rows


def _digest(inputs: Arrays, output_names: Collection[str]) -> bytes:
    digest = hashlib.sha256(repr(sorted(output_names)).encode())
    for name, array in sorted(inputs.items()):
        digest.update(repr((name, array.dtype, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.digest()
