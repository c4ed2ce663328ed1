"""The router process: listen, find the shards, serve, and drain when told to stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from contextlib import aclosing, suppress

import uvloop

from phalanx_router.listeners import listening
from phalanx_router.model import Model, ModelInfo
from phalanx_router.options import RouterOptions
from phalanx_router.registry import Registry
from phalanx_router.shards import ShardGroup

logger = logging.getLogger(__name__)

OnReady = Callable[[ModelInfo, dict[str, int]], None]


def serve(options: RouterOptions, on_ready: OnReady) -> None:
    """Returns after SIGTERM or SIGINT. Raises FatalError if the server cannot start or go on."""
    uvloop.run(_serve(options, on_ready))


async def _serve(options: RouterOptions, on_ready: OnReady) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    registry = Registry()
    async with listening(registry, options) as ports:
        logger.info("listening, and waiting for the shards", extra=ports)
        serving = asyncio.create_task(_serve_model(registry, options, lambda info: on_ready(info, ports)))
        stopping = asyncio.create_task(_drain_when_told(stop, registry, options.graceful_termination_timeout))
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


async def _serve_model(registry: Registry, options: RouterOptions, on_ready: Callable[[ModelInfo], None]) -> None:
    async with aclosing(await ShardGroup.connect(options.master_shard_uds_path)) as shards:
        model = await Model.load(shards, options)
        registry.add(model)
        gc.freeze()  # or every full collection would walk all that was imported
        on_ready(model.info)
        await model.run()


async def _drain_when_told(stop: asyncio.Event, registry: Registry, timeout_seconds: float) -> None:
    await stop.wait()
    logger.info("draining")
    try:
        async with asyncio.timeout(timeout_seconds):
            await asyncio.gather(*(model.drain() for model in registry))
    except TimeoutError:
        logger.warning(f"requests were still running after {timeout_seconds:g} s (--graceful-termination-timeout)")
