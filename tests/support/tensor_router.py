"""A router with a repository, in the test's own loop. Its workers are the real ones, but in threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import grpc
import httpx
import numpy as np

from phalanx.internal.errors import FatalError
from phalanx_launcher.supervision.restarts import RestartBudget
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.options import RouterOptions
from phalanx_router.serving.listeners import listening
from phalanx_router.tensor_models.hosting import Death, Process, RepositoryOptions
from phalanx_router.tensor_models.request import TensorRequest
from phalanx_shard.tensor_worker import server
from tests.support.options import options


class ThreadHost:
    def __init__(self, options):
        self.options = options
        self.max_restarts = 10
        self.started = []  # labels
        self.workers = {}  # the latest of each label
        self.batches = []  # the inputs of each, once it has begun
        self.may_load = asyncio.Event()
        self.may_run = threading.Event()
        self.crashes_on = lambda inputs: False
        self.may_load.set()
        self.may_run.set()

    def start(self, label, model_file, config):
        self.started.append(label)
        path = self.options.private_directory / str(len(self.started))
        worker = self.workers[label] = SimpleNamespace(death=asyncio.Future(), server=None)
        worker.loading = asyncio.create_task(self._load(worker, label, model_file, config, path))
        return Process(path, worker.death, lambda: _stop(worker))

    def new_budget(self):
        return RestartBudget(self.max_restarts, 600)

    def crash(self, label):
        self.workers[label].death.set_result(Death("it crashed", False))
        _stop(self.workers[label])

    async def _load(self, worker, label, model_file, config, path):
        await self.may_load.wait()
        try:
            service = await asyncio.to_thread(server.Service, model_file, config, "cpu")
        except FatalError as error:
            worker.death.set_result(Death(str(error), True))
            return
        run, loop = service.model.run, asyncio.get_running_loop()

        def watched_run(inputs, output_names):
            self.batches.append(inputs)
            self.may_run.wait()
            if self.crashes_on(inputs):
                is_stopped = threading.Event()
                loop.call_soon_threadsafe(lambda: (self.crash(label), is_stopped.set()))
                is_stopped.wait()
            return run(inputs, output_names)

        service.model.run = watched_run
        worker.server = server.listen(service, ThreadPoolExecutor(1), path)


def _stop(worker):
    worker.loading.cancel()
    if worker.server is not None:
        worker.server.stop(0)


@asynccontextmanager
async def tensor_router(root, memory=None, max_restarts=10, language_model_names=(), **settings):
    """It polls only when told to: `await router.poll()` finds what has changed, and waits for it to load or fail."""
    async with AsyncExitStack() as stack:
        private = memory or Path(stack.enter_context(TemporaryDirectory()))
        settings = {"model_management": False, "repository_poll_interval": 0, "port": 0, "grpc_port": 0, **settings}
        settings |= {"private_directory": private, "language_model_names": list(language_model_names)}
        host = ThreadHost(options(RepositoryOptions, model_repository=root, **settings))
        host.max_restarts = max_restarts
        registry, chosen = Registry(), options(RouterOptions, master_shard_uds_path=private, **settings)
        tensors = await stack.enter_async_context(aclosing(registry.tensors))
        stack.callback(host.may_run.set)
        await tensors.open(host)
        await tensors.wait_until_started()
        ports = await stack.enter_async_context(listening(registry, chosen))
        address = f"127.0.0.1:{ports['grpc_port']}"

        async def poll():
            await tensors.poll()
            await tensors.poll()
            for model in tensors:
                await tensors.wait_until_loaded(model)

        async def infer(name, version=None, timeout=None, outputs=(), **inputs):
            with TensorRequest("test", {}, timeout) as call:
                signature = call.use(tensors, name, version).signature
                arrays = {
                    key: np.array(value, signature.inputs[key].dtype) if isinstance(value, list) else value
                    for key, value in inputs.items()
                }
                return {key: array.tolist() for key, array in (await call.infer(arrays, outputs)).items()}

        headers = {"authorization": f"Bearer {chosen.api_key[0]}"} if chosen.api_key else {}
        http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{ports['port']}", headers=headers, timeout=60)
        yield SimpleNamespace(
            registry=registry,
            tensors=tensors,
            host=host,
            poll=poll,
            infer=infer,
            address=address,
            ports=ports,
            channel=await stack.enter_async_context(grpc.aio.insecure_channel(address)),
            http=await stack.enter_async_context(http),
        )
