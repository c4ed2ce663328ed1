"""The first control message that a child gets, which makes it a router, a shard or a tensor model's worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from phalanx.internal.settings.server import TelemetrySettings
from phalanx.internal.tensor_options import TensorWorkerOptions
from phalanx_router.options import RouterOptions
from phalanx_shard.options import ShardOptions


@dataclass(frozen=True)
class Environment:
    telemetry: TelemetrySettings
    private_directory: Path | None = None  # the launcher's, if that runs on this host


@dataclass(frozen=True)
class StartChild:
    name: str  # for logs and errors
    environment: Environment


@dataclass(frozen=True)
class StartRouter(StartChild):
    options: RouterOptions


@dataclass(frozen=True)
class StartShard(StartChild):
    options: ShardOptions
    # On another host, which has to find the files again: the model id and commit of each of the launcher's directories.
    origins: Mapping[str, tuple[str, str]] | None = None


@dataclass(frozen=True)
class StartTensorWorker(StartChild):
    options: TensorWorkerOptions
    socket_path: Path


StartMessage = StartRouter | StartShard | StartTensorWorker
