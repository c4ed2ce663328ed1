"""The model repository: polls its directory, and keeps the registry's tensor models in step with it."""

import asyncio
import json
import logging
from typing import NoReturn

from phalanx.internal.model_files import read_json
from phalanx.internal.tasks import cancel, forever
from phalanx_router.errors import UnknownModelError
from phalanx_router.lifecycle.served_model import State
from phalanx_router.tensor_models.scan import Listing, scan, settle
from phalanx_router.tensor_models.tensor_model import TENSORS, TensorModel
from phalanx_router.tensor_models.version import Hosting

logger = logging.getLogger(__name__)

_NOTHING = Listing(b"", {})


class Repository:
    def __init__(self, hosting: Hosting) -> None:
        """It is empty until the first `poll`. An earlier router may have left what the directory does not tell."""
        self.options, self._registry, self._hosting = hosting.options, hosting.registry, hosting
        self._models: dict[str, TensorModel] = {}  # also those that have left the registry and are still unloading
        self._seen: dict[str, Listing] = {}  # by the last scan
        self._settled: dict[str, Listing] = {}
        self._complaints: set[str] = set()
        self._scanning = asyncio.Lock()
        self._memory_path = self.options.private_directory / "repository.json"
        self._memory = read_json(self._memory_path, optional=True)
        self._unloaded: set[str] = set(self._memory.get("unloaded", ()))  # by request
        self._remembered_configs: dict[str, str] = dict(self._memory.get("configs", {}))

    async def keep_polling(self) -> NoReturn:
        while self.options.repository_poll_interval:
            await asyncio.sleep(self.options.repository_poll_interval)
            await self.poll()
        await forever()

    async def poll(self, trusted: bool | str = False) -> None:
        """What is trusted, all or one model, is taken as it is found, without waiting for it to stop changing."""
        async with self._scanning:
            try:
                found = await asyncio.to_thread(scan, self.options.directory)
            except OSError as error:
                self._complain({f"cannot read --model-repository, so its models stay as they are: {error}"})
                return
        taken = {name for name in found if self._registry.owner_of(name) not in (None, self._models.get(name))}
        self._complain(
            {f"{name} in --model-repository is not served: the language model has that name" for name in taken}
            | {f"cannot list {name} in --model-repository" for name in found if found[name] is None}
        )
        before, self._seen = self._seen, {}
        for name, listing in found.items():
            if name not in taken and (now := listing or before.get(name)):
                self._seen[name] = now
                if trusted in (True, name):
                    self._settled[name] = now
                elif name in self._settled or now == before.get(name):
                    self._settled[name] = settle(self._settled.get(name, _NOTHING), before.get(name, _NOTHING), now)
        for name in self._settled.keys() - self._seen.keys() - before.keys():
            del self._settled[name]
        self._apply()

    async def load(self, name: str) -> TensorModel:
        """Looks at the model's directory now, and tries again what has failed. Returns as loading begins."""
        self._registry.refuse_if_draining()
        await self.poll(trusted=name)
        if name not in self._seen.keys() & self._settled.keys():
            raise UnknownModelError("the repository has no such model")
        self._unloaded.discard(name)
        if name in self._models:
            self._models[name].forget_failures()
        self._apply()
        return self._models[name]

    async def wait_until_loaded(self, model: TensorModel) -> None:
        await self._registry.changes.until(lambda: not model.is_loading)

    def unload(self, name: str) -> None:
        """Until `load`, whatever happens to its directory. Requests that it has accepted are answered."""
        self._unloaded.add(self._registry.entry(TENSORS, name).name)
        self._apply()

    async def aclose(self) -> None:
        """The names stay in the registry, since callers try "not ready" again elsewhere, and "unknown" never."""
        lives = [version.life for model in self._models.values() for version in model.versions]
        for model in self._models.values():
            model.unload()
        await cancel(lives)

    def _apply(self) -> None:
        wanted = {name: listing for name, listing in self._settled.items() if name not in self._unloaded}
        for name, listing in wanted.items():
            if name not in self._models:
                self._models[name] = TensorModel(name, self._hosting)
                if (config := self._remembered_configs.pop(name, None)) is not None:
                    self._models[name].read_config(bytes.fromhex(config))
            self._registry.add(self._models[name])
            self._models[name].update(listing)
        for name in self._models.keys() - wanted.keys():
            self._registry.remove(self._models[name])
            self._models[name].unload()
            if all(version.state is State.ENDED for version in self._models[name].versions):
                del self._models[name]
        self._remember()

    def _remember(self) -> None:
        models = self._registry.entries(TENSORS)
        configs = {model.name: model.good_config.hex() for model in models if model.good_config is not None}
        if (memory := {"unloaded": sorted(self._unloaded), "configs": configs}) != self._memory:
            draft = self._memory_path.with_suffix(".draft")
            try:
                draft.write_text(json.dumps(memory))
                draft.replace(self._memory_path)
            except OSError as error:
                logger.warning(f"a restarted router will not know which models were unloaded: {error}")
            self._memory = memory

    def _complain(self, complaints: set[str]) -> None:
        for complaint in complaints - self._complaints:
            logger.error(complaint)
        self._complaints = complaints
