"""The life of one request to a tensor model, whichever API it came through.

    with TensorRequest("tfserving", headers, timeout_seconds) as call:
        version = call.use(registry.tensors, name, number)
        count = call.declare("x", dtype, shape)  # for each input, before it is decoded
        outputs = await call.infer({"x": array})

However the block is left, the request leaves the queue and exactly one outcome is recorded.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from math import prod
from types import TracebackType
from typing import Any, Self

from opentelemetry import trace

from phalanx.internal.tensors import BYTES, Array, Arrays, DType
from phalanx_router.errors import DroppedError, InvalidRequestError, RequestError
from phalanx_router.telemetry.tracing import CANCELLED, OK, begin_request, end_request, outcome_of, tracer
from phalanx_router.tensor_models.batcher import Job
from phalanx_router.tensor_models.repository import Repository
from phalanx_router.tensor_models.signature import check_names
from phalanx_router.tensor_models.version import TensorModelVersion


class TensorRequest:
    version: TensorModelVersion  # the one last given by `use`
    has_stalled = False  # as a stream of text can

    def __init__(self, api: str, headers: Mapping[str, str], timeout_seconds: float | None = None) -> None:
        self.id = uuid.uuid4().hex
        self._api, self._arrived_at = api, time.monotonic()
        self._span = begin_request(self.id, api, headers)
        self._repository: Repository | None = None
        self._held: dict[tuple[str, int | str | None], TensorModelVersion] = {}
        self._declared: dict[str, int] = {}  # bytes
        self._jobs: set[Job] = set()
        self._error: RequestError | None = None
        self._deadline: float | None = None
        if timeout_seconds is not None:
            self.set_timeout(timeout_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        outcome = outcome_of(error) if isinstance(error, Exception) else OK if error is None else CANCELLED
        for job in self._jobs:  # the others of a gathering in which one failed
            job.result.cancel()
        seconds = time.monotonic() - self._arrived_at
        for version in set(self._held.values()):
            version.metrics.requests[outcome].inc()
            if outcome == OK:
                version.metrics.request_seconds.observe(seconds)
        for version in self._held.values():
            version.release()
        if self._repository is not None:
            self._repository.leave()
        fields: dict[str, Any] = {"model": self.version.name, "version": self.version.number} if self._held else {}
        self._span.set_attributes({f"phalanx.{name}": value for name, value in fields.items()})
        # At thousands of requests a second, a line for each would cost more than the model.
        level = logging.DEBUG if outcome == OK else logging.INFO
        end_request(self._span, self.id, self._api, outcome, seconds, fields, level)
        self._error = None  # its traceback leads back here

    def set_timeout(self, seconds: float) -> None:
        """Counted from arrival. What has not begun to run by then is dropped. The earliest of several holds."""
        deadline = self._arrived_at + seconds
        self._deadline = deadline if self._deadline is None else min(deadline, self._deadline)

    def use(self, repository: Repository, name: str, version: int | str | None = None) -> TensorModelVersion:
        """The version that `declare` and `infer` are for from now on. It stays loaded until the call ends."""
        if self._repository is None:
            repository.enter()
            self._repository = repository
        if (name, version) not in self._held:
            self._held[name, version] = repository.find(name, version)
            self._held[name, version].hold()
        self.version, self._declared = self._held[name, version], {}
        return self.version

    def declare(self, name: str, dtype: DType, shape: Sequence[int]) -> int:
        """Checks an input before anything is allocated for it. Returns its number of elements."""
        if name in self._declared:
            raise InvalidRequestError("inputs", f"has `{name}` twice")
        self._declared[name] = self.version.signature.check_input(name, dtype, shape)
        self._check_size(name, sum(self._declared.values()))
        return prod(shape)

    async def infer(self, inputs: Arrays, output_names: Collection[str] = ()) -> dict[str, Array]:
        """The named outputs, or all. The arrays are read-only. Several of these may run at once."""
        version, num_bytes = self.version, 0
        for name, array in inputs.items():
            num_bytes += version.signature.check_input(name, array.dtype, array.shape)
            self._check_size(name, num_bytes)
            if array.dtype == BYTES:  # one long string may stand in every place
                num_bytes += sum(map(len, array.flat))
                self._check_size(name, num_bytes)
        version.signature.check_complete(inputs)
        if version.signature.outputs:
            check_names("outputs", output_names, version.signature.outputs)
        outputs = await self._run(version, inputs, output_names if version.signature.outputs else (), num_bytes)
        check_names("outputs", output_names, outputs)
        return {name: outputs[name] for name in output_names or outputs}

    def on_error(self, error: RequestError) -> None:
        self._error = self._error or error
        for job in self._jobs:
            job.fail(error)

    async def _run(
        self, version: TensorModelVersion, inputs: Arrays, output_names: Collection[str], num_bytes: int
    ) -> Arrays:
        if self._error is not None:
            raise self._error
        job = version.batcher.add(inputs, output_names, num_bytes)
        self._jobs.add(job)
        timer = None
        if self._deadline is not None:
            if (seconds := self._deadline - time.monotonic()) > 0:
                timer = asyncio.get_running_loop().call_later(seconds, _drop_if_waiting, job)
            else:
                _drop_if_waiting(job)
        try:
            return await job.result
        finally:
            if timer is not None:
                timer.cancel()
            version.batcher.remove(job)
            self._jobs.discard(job)
            if self._span.is_recording():
                self._trace(job)

    def _trace(self, job: Job) -> None:
        now, parent = time.monotonic(), trace.set_span_in_context(self._span)
        offset = time.time() - now
        phases = [("queue", job.queued_at, job.started_at or now)]
        for name, began, ended in phases + ([("compute", job.started_at, now)] if job.started_at else []):
            span = tracer.start_span(name, parent, start_time=int((began + offset) * 1e9))
            span.end(int((ended + offset) * 1e9))

    def _check_size(self, name: str, num_bytes: int) -> None:
        assert self._repository is not None
        if num_bytes > (limit := self._repository.options.payload_limit):
            raise InvalidRequestError(name, f"brings the inputs to more than {limit} bytes (--payload-limit)")


def _drop_if_waiting(job: Job) -> None:
    if job.started_at is None:
        job.fail(DroppedError("the request's deadline passed while it waited for a batch"))
