"""One version of a tensor model, from loading its worker to the end of its last request."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from enum import Enum
from pathlib import Path
from typing import Any

from phalanx.internal.errors import FatalError
from phalanx.internal.tensor_worker_pb2 import Description
from phalanx.internal.tensors import FORMAT_OF_FILE, TensorSpec
from phalanx_router.tensor_models.batcher import Batcher
from phalanx_router.tensor_models.config import TensorModelConfig
from phalanx_router.tensor_models.embedder import Embedder
from phalanx_router.tensor_models.hosting import Host
from phalanx_router.tensor_models.metrics import VersionMetrics
from phalanx_router.tensor_models.scan import Files, list_files
from phalanx_router.tensor_models.signature import Signature
from phalanx_router.tensor_models.worker_client import TensorWorkerClient, WorkerLostError

logger = logging.getLogger(__name__)

_FIRST_LOAD_TRIES = 2  # for a worker that dies without saying why


class State(Enum):
    LOADING = "loading"
    AVAILABLE = "available"  # also while its worker restarts, since requests then only wait
    UNLOADING = "unloading"
    ENDED = "ended"


class TensorModelVersion:
    # These are set once it is available.
    format: str
    device: str
    signature: Signature
    batcher: Batcher
    metrics: VersionMetrics
    embedder: Embedder | None = None

    def __init__(
        self,
        name: str,
        number: int,
        files: Files,
        config: TensorModelConfig,
        host: Host,
        on_change: Callable[[], None],
    ) -> None:
        self.name, self.number, self.label = name, number, f"{name}/{number}"
        self.files, self.directory, self.config = files, files.directory, config
        self.state = State.LOADING
        self.error = ""  # why it ended, unless it was told to
        self._host, self._options, self._on_change = host, host.options, on_change
        self._budget = host.new_budget()
        self._has_loaded = False
        self._holders = 0
        self.life = asyncio.create_task(self._live())
        self.life.add_done_callback(lambda _: self._enter(State.ENDED))

    @property
    def max_batch_rows(self) -> int:
        """0 if requests are never merged."""
        return self.batcher.max_rows

    def hold(self) -> None:
        """Puts off unloading until `release`."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self.state is State.UNLOADING and not self._holders:
            self.life.cancel()

    def unload(self) -> None:
        if self.state in (State.LOADING, State.AVAILABLE):
            self.state = State.UNLOADING
            if not self._holders:
                self.life.cancel()

    async def _live(self) -> None:
        try:
            await self._keep_worker()
        except Exception as error:
            self.error = str(error) if isinstance(error, FatalError) else f"{type(error).__name__}: {error}"
            logger.error(f"cannot serve {self.label}: {self.error}", exc_info=not isinstance(error, FatalError))
        finally:
            self.embedder = None  # with its tokenizer and threads, since an ended version is kept for the status
            if self._has_loaded:
                self.batcher.end(f"{self.label} is no longer served: {self.error or 'the server is shutting down'}")
                self.metrics.close()
                logger.info(f"unloaded {self.label}")

    async def _keep_worker(self) -> None:
        model_file, tries = self._find_model_file(), 0
        while True:
            process = self._host.start(self.label, model_file, self.config.model_dump())
            try:
                async with aclosing(TensorWorkerClient(process, self._options.step_timeout)) as worker:
                    await self._load(worker)
                    await self._serve(worker)
            except WorkerLostError as lost:
                tries += 1
                if not self._has_loaded and (lost.is_reported or tries == _FIRST_LOAD_TRIES):
                    raise
                # A crash that a request may have caused is free, or a caller could end the version by sending it again.
                was_running = self._has_loaded and self.batcher.note_crash(str(lost))
                pause_seconds = 0.0 if was_running else self._budget.spend(str(lost), time.monotonic())
                logger.warning(f"restarting the worker of {self.label}: {lost}", extra={"pause_seconds": pause_seconds})
            if self._has_loaded:
                self.metrics.restarts.inc()
            await asyncio.sleep(pause_seconds)
            await self._check_unchanged()

    def _find_model_file(self) -> Path:
        paths = {path for path, *_ in self.files.stamps}
        for name in FORMAT_OF_FILE:
            if str(self.directory / name) in paths:
                self.format = FORMAT_OF_FILE[name]
                return self.directory / name
        raise FatalError(f"its directory has none of {', '.join(FORMAT_OF_FILE)}")

    async def _load(self, worker: TensorWorkerClient) -> None:
        began = time.monotonic()
        await worker.wait_until_loaded()
        if not self._has_loaded:
            await asyncio.to_thread(self._prepare, worker.description)
            if self.embedder is not None:
                await self.embedder.try_out(worker.run)
        await self._check_unchanged()
        self._budget.note_ready()
        if not self._has_loaded:
            self.metrics = VersionMetrics(self.name, self.number)
            self.batcher = Batcher(self.label, self.config, worker.description.max_batch_rows, self.metrics)
            self._has_loaded = True
            fields = {"format": self.format, "device": self.device, "max_batch_rows": self.max_batch_rows}
            logger.info(f"loaded {self.label} in {time.monotonic() - began:.1f} s", extra=fields)
            self._enter(State.AVAILABLE)

    def _prepare(self, description: Description) -> None:
        """Runs in a thread, before the version is switched to. A FatalError fails the version."""
        self.device = description.device
        self.signature = Signature(
            {spec.name: TensorSpec.decoded(spec) for spec in description.inputs},
            {spec.name: TensorSpec.decoded(spec) for spec in description.outputs},
        )
        if config := self.config.embedding:
            max_requests, threads = self.config.max_queue_size, self._options.validation_workers
            self.embedder = Embedder(self.directory, config, self.signature, max_requests, threads)

    async def _check_unchanged(self) -> None:
        """The first load must have seen the whole directory. A restart needs only what that load has read."""
        now = await asyncio.to_thread(list_files, self.directory)
        if not (now.still_has(self.files) if self._has_loaded else now == self.files):
            raise FatalError("its files have changed or gone since they were found")

    async def _serve(self, worker: TensorWorkerClient) -> None:
        """Raises WorkerLostError."""
        batching: asyncio.Future[Any] = asyncio.create_task(self.batcher.run(worker))
        try:
            await asyncio.wait([batching, worker.lost], return_when=asyncio.FIRST_COMPLETED)
            if batching.done():
                batching.result()
            raise worker.lost.result()
        finally:
            batching.cancel()

    def _enter(self, state: State) -> None:
        self.state = state
        self._on_change()
