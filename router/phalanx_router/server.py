"""The router process: listen, find the shards, serve, and drain when told to stop."""

import asyncio
import gc
import logging
import signal
import time
from contextlib import aclosing

import uvloop

from phalanx.internal.errors import FatalError
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.lifecycle.supervision import Supervision
from phalanx_router.options import RouterOptions
from phalanx_router.serving.listeners import listening
from phalanx_router.telemetry import metrics

logger = logging.getLogger(__name__)

_LAG_INTERVAL_SECONDS = 0.5


def serve(options: RouterOptions, supervision: Supervision) -> None:
    """Returns after SIGTERM or SIGINT. Raises FatalError if the server cannot start or go on."""
    uvloop.run(_serve(options, supervision))


async def _serve(options: RouterOptions, supervision: Supervision) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    metrics.LOOP_TASKS.set_function(lambda: len(asyncio.all_tasks()))
    registry = Registry()
    if supervision.tensor_host is not None:
        await registry.tensors.open(supervision.tensor_host)
    async with listening(registry, options) as ports, aclosing(registry.tensors):
        logger.info(f"listening, and waiting for the {'shards' if supervision.groups else 'models'}", extra=ports)
        jobs = [
            asyncio.create_task(_serve_models(registry, options, supervision, ports)),
            asyncio.create_task(registry.tensors.keep_polling()),
            asyncio.create_task(_drain_when_told(stop, registry, options.graceful_termination_timeout)),
            asyncio.create_task(_fail_when_told(supervision)),
            asyncio.create_task(_measure_lag()),
        ]
        cause = "the server is shutting down"
        try:
            for job in (await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED))[0]:
                job.result()
        except Exception as error:
            cause = str(error)
            raise
        finally:
            for model in registry:
                model.replicas.end(cause)
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)


async def _serve_models(
    registry: Registry, options: RouterOptions, supervision: Supervision, ports: dict[str, int]
) -> None:
    async def report_when_ready() -> None:
        await registry.tensors.wait_until_started()
        if registry.expects_language_model:
            await has_language_model.wait()
        metrics.START_SECONDS.set(time.monotonic() - began)
        gc.freeze()  # or every full collection would walk all that was imported
        # They still walk every queued request and every token so far, so they run a tenth as often as usual.
        gc.set_threshold(*gc.get_threshold()[:2], 100)
        supervision.report_serving(registry, ports)

    def open_for_requests() -> None:
        registry.add(model)
        has_language_model.set()

    began, has_language_model = time.monotonic(), asyncio.Event()
    reporting = asyncio.create_task(report_when_ready())
    try:
        if not registry.expects_language_model:
            await asyncio.gather(reporting, asyncio.Future[None]())
        model = await LanguageModel.load(options, supervision)
        await asyncio.gather(reporting, model.run(open_for_requests))
    finally:
        reporting.cancel()


async def _fail_when_told(supervision: Supervision) -> None:
    raise FatalError(await supervision.listen())


async def _measure_lag() -> None:
    while True:
        due = time.monotonic() + _LAG_INTERVAL_SECONDS
        await asyncio.sleep(_LAG_INTERVAL_SECONDS)
        metrics.LOOP_LAG_SECONDS.observe(max(0, time.monotonic() - due))


async def _drain_when_told(stop: asyncio.Event, registry: Registry, timeout_seconds: float) -> None:
    await stop.wait()
    logger.info("draining")
    try:
        async with asyncio.timeout(timeout_seconds):
            await asyncio.gather(registry.tensors.drain(), *(model.admission.drain() for model in registry))
    except TimeoutError:
        logger.warning(f"requests were still running after {timeout_seconds:g} s (--graceful-termination-timeout)")
