"""A tensor model: which of the versions in its directory should run, and which one a request gets.

A version is unloaded only once what replaces it is available, so a broken one changes nothing.
"""

import logging
from typing import Any, NamedTuple

from phalanx.internal.errors import FatalError
from phalanx_router.errors import RequestError, UnavailableError, UnknownModelError, UnknownVersionError
from phalanx_router.lifecycle.registry import Registry, Task
from phalanx_router.lifecycle.served_model import State
from phalanx_router.pooling.tasks import tasks_for
from phalanx_router.tensor_models import metrics
from phalanx_router.tensor_models.config import CONFIG_FILE, TensorModelConfig, parse_config
from phalanx_router.tensor_models.scan import Listing, version_number
from phalanx_router.tensor_models.version import Hosting, TensorModelVersion

logger = logging.getLogger(__name__)

_ENDED_VERSIONS_SHOWN = 16
_MAX_NAMES_QUOTED = 20
_PRECEDENCE = [State.ENDED, State.UNLOADING, State.LOADING, State.AVAILABLE]


class Status(NamedTuple):
    number: int
    state: State
    error: str  # of an available version: why a reload of it, or a change of the config, has not taken effect


class TensorModel:
    """An entry in the registry."""

    is_configured = False
    adapter_names = ()

    def __init__(self, name: str, hosting: Hosting) -> None:
        self.name, self.names = name, (name,)
        self.default: TensorModelVersion | None = None  # what a request that names no version gets
        self.error = ""  # what is wrong with its config or directory
        self.is_wanted = True
        self.good_config: bytes | None = None  # the last content of the file that was valid
        self.versions: list[TensorModelVersion] = []  # oldest first; a number comes twice while it is reloaded
        self._hosting = hosting
        self._listing: Listing | None = None
        self._config: TensorModelConfig | None = None
        self._config_error = ""
        self._serving: dict[int, TensorModelVersion] = {}

    @property
    def tasks(self) -> tuple[Task[Any, Any], ...]:
        """Versions that are loading or broken count too, or a caller would get another model's vectors meanwhile."""
        configs = filter(None, (each.config.embedding for each in self.versions))
        return (TENSORS, *dict.fromkeys(task for each in configs for task in tasks_for(len(each.labels or ()))))

    @property
    def available(self) -> list[TensorModelVersion]:
        return [self._serving[number] for number in sorted(self._serving)]

    @property
    def is_loading(self) -> bool:
        return any(version.state is State.LOADING for version in self.versions)

    @property
    def problem(self) -> str:
        """The model's own error, or else that of its newest version that has one."""
        errors = (f"version {status.number}: {status.error}" for status in reversed(self.statuses()) if status.error)
        return self.error or next(errors, "")

    def statuses(self) -> list[Status]:
        states = {each.version: each.state for each in sorted(self.versions, key=lambda v: _PRECEDENCE.index(v.state))}
        errors = {each.version: each.error for each in self.versions}
        return [
            Status(number, state, errors[number] or (self.error if state is State.AVAILABLE else ""))
            for number, state in sorted(states.items())
        ]

    def find(self, version: int | str | None = None) -> TensorModelVersion:
        if version is None or version == "":
            if self.default is None:
                why = "it is still loading" if self.is_loading else self.problem or "it has been unloaded"
                raise UnavailableError(f"{self.name} is not ready: {why}")
            return self.default
        number = version_number(version) if isinstance(version, str) else version
        if number is not None and number in self._serving:
            return self._serving[number]
        status = next((status for status in self.statuses() if status.number == number), None)
        if status and (status.state is State.LOADING or status.error):
            raise UnavailableError(f"{self.name}/{number} is not ready: {status.error or 'it is still loading'}")
        served = ", ".join(str(each.version) for each in self.available) or "none"
        raise UnknownVersionError(f"{self.name} has no such version; it serves {served}")

    async def is_ready(self, version: int | str | None = None) -> bool:
        try:
            self.find(version)
        except UnavailableError:
            return False
        return not self._hosting.registry.is_draining

    def update(self, listing: Listing) -> None:
        before, self._listing, self.is_wanted = self._listing, listing, True
        if before is None or listing.config != before.config:
            self.read_config(listing.config)
        self._reconcile()

    def unload(self) -> None:
        self.is_wanted = False
        self._reconcile()

    def forget_failures(self) -> None:
        """So that they are tried again, though their files have not changed."""
        self.versions = [version for version in self.versions if not version.error]

    def read_config(self, content: bytes | str) -> None:
        try:
            if isinstance(content, str):
                raise FatalError(content)
            self._config = parse_config(content, f"{self.name}/{CONFIG_FILE}")
            self.good_config, self._config_error = content, ""
        except FatalError as error:
            self._config_error = str(error)

    def _reconcile(self) -> None:
        pinned = self._config.version if self._config else None
        wanted, error = self._choose() if self.is_wanted else ([], "")
        is_complete = not self.is_wanted or (bool(wanted) and all(each.state is State.AVAILABLE for each in wanted))
        for version in self.versions:
            if version not in wanted and (is_complete or version.state is State.LOADING):
                version.unload()
        self._serving = {each.version: each for each in self.versions if each.state is State.AVAILABLE}
        newest = self._serving[max(self._serving)] if self._serving else None
        if pinned is not None:  # until it is there, requests get what they got before, and never a newer one
            newest = self._serving.get(pinned) or (self.default and self._serving.get(self.default.version))
        self.default = newest
        if error and error != self.error:
            logger.error(error)
        self.error = error
        self._tidy()
        self._hosting.registry.changes.notify()

    def _choose(self) -> tuple[list[TensorModelVersion], str]:
        """The versions that should run, started if need be. None means that those which run should stay."""
        assert self._listing is not None
        config, found = self._config, self._listing.versions
        if config is None:
            return [], self._config_error
        if not found:
            return [], self._config_error or f"{self.name} has no version: that is a directory such as {self.name}/1"
        if config.version is not None and config.version not in found:
            return [], self._config_error or f"{self.name}/{CONFIG_FILE} pins version {config.version}, which is absent"
        wanted: list[TensorModelVersion] = []
        for number in sorted(found, key=lambda number: (number == config.version, number), reverse=True):
            if version := self._usable(number, config.for_one_version()):
                wanted.append(version)
            if len(wanted) == config.keep_versions or (number == config.version and not version):
                break
        return wanted, self._config_error

    def _usable(self, number: int, config: TensorModelConfig) -> TensorModelVersion | None:
        """The load of the present files and config. If that has failed, an earlier one that still runs."""
        assert self._listing is not None
        files = self._listing.versions[number]
        loads = [each for each in reversed(self.versions) if each.version == number]
        same = [each for each in loads if each.files == files and each.config == config]
        if running := next((each for each in same if each.state in (State.LOADING, State.AVAILABLE)), None):
            # The config has been put right again, and what failed meanwhile is of no more interest.
            self.versions = [each for each in self.versions if not (each in loads and each.error)]
            return running
        if any(each.error for each in same):
            return next((each for each in loads if each.state is State.AVAILABLE), None)
        self.versions.append(TensorModelVersion(self.name, number, files, config, self._hosting, self._reconcile))
        return self.versions[-1]

    def _tidy(self) -> None:
        """A failure is remembered as long as its directory is there, or it would be tried again and again."""
        found = self._listing.versions if self._listing and self.is_wanted else {}
        last = {each.version: each for each in self.versions if each.error}
        unloaded = [each for each in self.versions if each.state is State.ENDED and not each.error]
        forgotten = unloaded[:-_ENDED_VERSIONS_SHOWN] + [
            each
            for each in self.versions
            if each.state is State.ENDED
            and each.error
            and (each.version not in found or each is not last[each.version])
        ]
        self.versions = [each for each in self.versions if each not in forgotten]
        metrics.DEFAULT_VERSION.labels(self.name).set(self.default.version if self.default else -1)
        metrics.ERRORS.labels(self.name).set(bool(self.error) + sum(bool(each.error) for each in self.versions))
        if not self.is_wanted:
            metrics.DEFAULT_VERSION.remove(self.name)
            metrics.ERRORS.remove(self.name)


def _explain_missing(registry: Registry, name: str) -> RequestError:
    served = ", ".join(model.name for model in registry.entries(TENSORS)[:_MAX_NAMES_QUOTED]) or "none"
    return UnknownModelError(f"no such tensor model; this server has {served}")


TENSORS: Task[TensorModel, TensorModelVersion] = Task("tensors", _explain_missing, does="takes tensors")
