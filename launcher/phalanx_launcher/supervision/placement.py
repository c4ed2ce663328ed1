"""Where a replica's shards run. The supervisor treats them alike wherever that is."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from phalanx.internal.protocol import socket_address
from phalanx_launcher.config.settings import Values
from phalanx_launcher.supervision.child_process import ChildProcess


class Shard(Protocol):
    """As much of a ChildProcess as one on another host has too."""

    name: str
    down: asyncio.Future[str | None]
    has_reported: bool
    is_frozen: bool

    async def stacks(self) -> str: ...

    async def stop(self) -> None: ...

    async def kill(self) -> None: ...


class Placed(NamedTuple):
    workers: Sequence[Shard]  # by rank
    address: str | None  # of rank 0's gRPC service; None if a worker is down already


class Placement(Protocol):
    async def start(self, replica: int) -> Placed:
        """May wait for room. It is called again once the workers that it returned have been killed."""

    async def aclose(self) -> None:
        """Called once every worker has been stopped."""


def shard_name(values: Values) -> str:
    replica = f" of replica {values['replica']}" if values.get("num_replicas", 1) > 1 else ""
    return f"shard {values['rank']}{replica}"


class LocalPlacement:
    """As children of the launcher, behind Unix sockets."""

    def __init__(self, values: Values) -> None:
        self._values = values

    async def start(self, replica: int) -> Placed:
        path = self._values["shard_uds_path"] + (f"-r{replica}" if replica else "")
        workers = []
        for rank in range(self._values["num_shard"]):
            values = {**self._values, "replica": replica, "rank": rank, "shard_uds_path": path}
            workers.append(await ChildProcess.start(shard_name(values), values))
        return Placed(workers, socket_address(Path(f"{path}-0")))

    async def aclose(self) -> None:
        pass
