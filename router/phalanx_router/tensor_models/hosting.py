"""What the repository needs from whoever starts its workers. The launcher implements it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class RepositoryOptions:
    """See the launcher's settings of the same names."""

    model_repository: Path
    repository_poll_interval: float
    model_management: bool
    payload_limit: int
    validation_workers: int
    step_timeout: float
    private_directory: Path  # outlives the router
    language_model_names: list[str]  # with its adapters'; empty if there is none


class Death(NamedTuple):
    cause: str
    is_reported: bool  # by the worker itself, so the same files would fail again


class Process(NamedTuple):
    socket_path: Path
    death: asyncio.Future[Death]
    kill: Callable[[], None]


class Budget(Protocol):
    def spend(self, cause: str, now: float) -> float:
        """Returns the seconds to wait before a restart, or raises FatalError if there is to be none."""

    def note_ready(self) -> None: ...


class Host(Protocol):
    options: RepositoryOptions

    def start(self, label: str, model_file: Path, config: Mapping[str, Any]) -> Process: ...

    def new_budget(self) -> Budget: ...
