"""The three ways to run a server: all of it, or a router or one shard on its own."""

import asyncio
import secrets
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from phalanx.internal.errors import FatalError
from phalanx.internal.settings.models import LanguageModelSettings
from phalanx.internal.sockets import claimed
from phalanx_launcher.commands.doctor import examine
from phalanx_launcher.config import resolution
from phalanx_launcher.config.model_repository import refuse_clashes
from phalanx_launcher.config.resolution import FoundModel
from phalanx_launcher.config.settings import Settings
from phalanx_launcher.supervision import child_main, ray_cluster
from phalanx_launcher.supervision.placement import Placement, ShardPlacement, shard_name
from phalanx_launcher.supervision.start_messages import Environment, StartRouter, StartShard
from phalanx_launcher.supervision.supervisor import Supervisor
from phalanx_router.engine.limits import resolve_limits
from phalanx_router.options import LanguageModelOptions, RepositoryOptions
from phalanx_shard.options import ShardOptions


def serve(settings: Settings) -> None:
    on_ray = settings.server.ray_address is not None
    if on_ray and any(model.shard_uds_path is not None for model in settings.language_models):
        raise FatalError("--shard-uds-path does not go with --ray-address, whose shards listen on TCP")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="phalanx-", ignore_cleanup_errors=True)))
        models = {
            f"language-{index}": _with_socket_path(model, directory / f"shard{index}", stack)
            for index, model in enumerate(settings.language_models)
        }
        router = resolution.router_options(settings)
        served = [resolution.language_model_options(model, key) for key, model in models.items()]
        if settings.server.ray_address is not None:
            ray_cluster.connect(settings.server.ray_address)
            served = [replace(each, shard_secret=secrets.token_hex(32)) for each in served]
        found = {key: resolution.find_model(model, on_ray) for key, model in models.items()}
        served = [resolution.with_found_model(each, found[each.key]) for each in served]
        router = resolution.with_room_for_images(router, settings, found.values())
        names = _distinct_names(served)
        repository = None
        if settings.repository is not None:
            repository = RepositoryOptions(**vars(settings.repository), private_directory=directory)
            refuse_clashes(repository.directory, names)
        environment, placements = Environment(settings.telemetry, directory), {}
        for each in served:
            label = each.names[0] if len(served) > 1 else ""
            placements[each.key] = _place(found[each.key], on_ray, each.shard_secret, environment, label)
        router = replace(router, language_models=tuple(served), repository=repository)
        asyncio.run(Supervisor(router, placements, environment).run())


def router(settings: Settings) -> NoReturn:
    [model] = settings.language_models
    if not (paths := [Path(path).resolve() for path in model.master_shard_uds_path]):
        raise FatalError("a router on its own needs --master-shard-uds-path")
    if len(set(paths)) < len(paths):
        raise FatalError("--master-shard-uds-path names one socket twice")
    options = resolution.router_options(settings)
    language_model = resolution.language_model_options(replace(model, num_replicas=len(paths)), "language-0")
    options = replace(options, language_models=(language_model,))
    child_main.run(StartRouter("router", Environment(settings.telemetry), options))


def shard(settings: Settings) -> NoReturn:
    [model] = settings.language_models
    if model.shard_uds_path is None:
        raise FatalError("a shard on its own needs --shard-uds-path")
    found = resolution.find_model(model)
    if model.rank >= found.options.num_shard:
        raise FatalError(f"--rank {model.rank} must be below --num-shard {found.options.num_shard}")
    found.fetch_weights()
    child_main.run(StartShard(shard_name(found.options), Environment(settings.telemetry), found.options))


def doctor(settings: Settings) -> NoReturn:
    """Ports are not tried, since the server in question may be running."""

    def find_model() -> ShardOptions | None:
        resolution.router_options(settings, tries_ports=False)
        if not settings.language_models:
            return None
        [model] = settings.language_models
        if settings.server.ray_address is not None:
            raise FatalError("doctor examines only this host; run it on one of the cluster's, without --ray-address")
        found = resolution.find_model(model)
        options = resolution.language_model_options(model, "language-0")
        resolve_limits(options, found.config.context_tokens, options.max_batch_total_tokens)
        return found.options

    raise SystemExit(0 if examine(find_model, settings.telemetry) else 1)


def _distinct_names(models: list[LanguageModelOptions]) -> set[str]:
    """Two models may have one id, which then finds the first, but each needs a name of its own."""
    names: set[str] = set()
    for model in models:
        if taken := names & {model.names[0], *model.adapter_names}:
            raise FatalError(f"two models are named {min(taken)}; see --served-model-name")
        names |= {*model.names, *model.adapter_names}
    return names


def _with_socket_path(model: LanguageModelSettings, default: Path, claims: ExitStack) -> LanguageModelSettings:
    path = str(Path(model.shard_uds_path or default))
    # Or our router would take over the shards of the server that is already there.
    claims.enter_context(claimed(path))
    with claimed(f"{path}-0"):
        return replace(model, shard_uds_path=path)


def _place(model: FoundModel, on_ray: bool, secret: str, environment: Environment, label: str) -> Placement:
    if not on_ray:
        model.fetch_weights()
        return ShardPlacement(model.options, environment, label)
    from phalanx_launcher.supervision.ray_placement import RayPlacement  # needs the extra

    return RayPlacement(replace(model.options, shard_secret=secret), model.origins, environment.telemetry, label)
