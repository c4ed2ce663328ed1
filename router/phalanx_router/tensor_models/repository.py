"""The tensor models that a server has: polling their directory, and loading and unloading them on request."""

import asyncio
import json
import logging
from collections.abc import Iterator

from phalanx.internal.model_files import read_json
from phalanx_router.errors import UnavailableError, UnknownModelError
from phalanx_router.tensor_models.hosting import Host, RepositoryOptions
from phalanx_router.tensor_models.scan import Listing, scan, settle
from phalanx_router.tensor_models.tensor_model import TensorModel
from phalanx_router.tensor_models.version import State, TensorModelVersion

logger = logging.getLogger(__name__)

_NOTHING = Listing(b"", {})
_MAX_NAMES_QUOTED = 20


class Repository:
    """Empty for good, unless it is opened."""

    options: RepositoryOptions

    def __init__(self) -> None:
        self.is_open = False
        self.has_started = True  # every model that was there at first has loaded or failed
        self._models: dict[str, TensorModel] = {}
        self._seen: dict[str, Listing] = {}  # by the last scan
        self._settled: dict[str, Listing] = {}
        self._unloaded: set[str] = set()  # by request
        self._complaints: set[str] = set()
        self._changed = asyncio.Event()
        self._scanning = asyncio.Lock()
        self._calls = 0
        self.is_draining = False
        self._is_closed = False

    def __iter__(self) -> Iterator[TensorModel]:
        return (model for name, model in sorted(self._models.items()) if name in self)

    def __contains__(self, name: object) -> bool:
        """Names outlast closing, since callers try "not ready" again elsewhere, and "unknown" never."""
        return isinstance(name, str) and name in self._models and (self._models[name].is_wanted or self._is_closed)

    @property
    def is_ready(self) -> bool:
        return self.has_started and not self.is_draining

    @property
    def has_only_failures(self) -> bool:
        return any(True for _ in self) and not any(model.default for model in self)

    def model(self, name: str) -> TensorModel:
        if name not in self:
            served = ", ".join([model.name for model in self][:_MAX_NAMES_QUOTED]) or "none"
            raise UnknownModelError(f"no such tensor model; this server has {served}")
        return self._models[name]

    def find(self, name: str, version: int | str | None = None) -> TensorModelVersion:
        return self.model(name).find(version)

    async def open(self, host: Host) -> None:
        """Starts loading what is there. An earlier router may have left what the directory does not tell."""
        self.options, self._host = host.options, host
        self.is_open, self.has_started = True, False
        self._memory_path = host.options.private_directory / "repository.json"
        memory = read_json(self._memory_path, optional=True)
        self._unloaded = set(memory.get("unloaded", ()))
        self._remembered_configs: dict[str, str] = memory.get("configs", {})
        self._memory = memory
        await self.poll(trusted=True)

    async def wait_until_started(self) -> None:
        while any(model.is_loading for model in self):
            await self._wait_for_change()
        self.has_started = True

    async def keep_polling(self) -> None:
        if not (self.is_open and self.options.repository_poll_interval):
            await asyncio.Future[None]()
        while True:
            await asyncio.sleep(self.options.repository_poll_interval)
            await self.poll()

    async def poll(self, trusted: bool | str = False) -> None:
        """What is trusted, all or one model, is taken as it is found, without waiting for it to stop changing."""
        async with self._scanning:
            try:
                found = await asyncio.to_thread(scan, self.options.model_repository)
            except OSError as error:
                self._complain({f"cannot read --model-repository, so its models stay as they are: {error}"})
                return
        taken = found.keys() & self.options.language_model_names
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
        self._refuse_if_draining()
        await self.poll(trusted=name)
        if name not in self._seen.keys() & self._settled.keys():
            raise UnknownModelError("the repository has no such model")
        self._unloaded.discard(name)
        if name in self._models:
            self._models[name].forget_failures()
        self._apply()
        return self._models[name]

    async def wait_until_loaded(self, model: TensorModel) -> None:
        while model.is_loading:
            await self._wait_for_change()

    def unload(self, name: str) -> None:
        """Until `load`, whatever happens to its directory. Requests that it has accepted are answered."""
        self._unloaded.add(self.model(name).name)
        self._apply()

    def enter(self) -> None:
        """A call begins. Draining waits until it leaves."""
        self._refuse_if_draining()
        self._calls += 1

    def leave(self) -> None:
        self._calls -= 1
        if self.is_draining:
            self._changed.set()

    async def drain(self) -> None:
        self.is_draining = True
        while self._calls:
            await self._wait_for_change()

    async def aclose(self) -> None:
        self._is_closed = True
        lives = [version.life for model in self._models.values() for version in model.versions]
        for model in self._models.values():
            model.unload()
        for life in lives:
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)

    def _apply(self) -> None:
        wanted = {name: listing for name, listing in self._settled.items() if name not in self._unloaded}
        for name, listing in wanted.items():
            if name not in self._models:
                self._models[name] = TensorModel(name, self._host, self._changed.set)
                if (config := self._remembered_configs.pop(name, None)) is not None:
                    self._models[name].read_config(bytes.fromhex(config))
            self._models[name].update(listing)
        for name in self._models.keys() - wanted.keys():
            self._models[name].unload()
            if all(version.state is State.ENDED for version in self._models[name].versions):
                del self._models[name]
        self._remember()

    def _remember(self) -> None:
        configs = {model.name: model.good_config.hex() for model in self if model.good_config is not None}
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

    def _refuse_if_draining(self) -> None:
        if self.is_draining:
            raise UnavailableError("the server is shutting down")

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
