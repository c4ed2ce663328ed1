"""The three ways to run a server: all of it, or a router or one shard on its own.

Whatever can be refused is refused before the weights are downloaded or loaded.
"""

import asyncio
import logging
import secrets
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx.internal.sockets import claimed
from phalanx_launcher.artifacts.adapters import fetch_adapters
from phalanx_launcher.artifacts.download import ModelSource, locate, small_files
from phalanx_launcher.commands.doctor import examine
from phalanx_launcher.config import devices
from phalanx_launcher.config.model_repository import refuse_clashes
from phalanx_launcher.config.settings import REQUESTS_PER_REPLICA, Values, options_from
from phalanx_launcher.supervision import child_main, ray_cluster
from phalanx_launcher.supervision.placement import LocalPlacement
from phalanx_launcher.supervision.supervisor import supervise
from phalanx_launcher.telemetry import traces
from phalanx_router.engine.limits import resolve_limits
from phalanx_router.options import RouterOptions, model_names
from phalanx_router.serving.auth import gather_keys
from phalanx_router.serving.ports import check_ports
from phalanx_router.serving.tls import load_tls
from phalanx_router.text.chat import ChatTemplate
from phalanx_shard.loader.config import ModelConfig

logger = logging.getLogger(__name__)


def serve(settings: Values) -> None:
    on_ray = settings["ray_address"] is not None
    if on_ray and settings["shard_uds_path"] is not None:
        raise FatalError("--shard-uds-path does not go with --ray-address, whose shards listen on TCP")
    if on_ray and settings["model_id"] is None:
        raise FatalError("--ray-address places a language model's shards, and tensor models run on this host")
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="phalanx-", ignore_cleanup_errors=True))
        socket_path = settings["shard_uds_path"] or f"{directory}/shard"
        # Or our router would take over the shards of the server that is already there.
        stack.enter_context(claimed(socket_path))
        with claimed(f"{socket_path}-0"):
            values = {**settings, "private_directory": directory, "shard_uds_path": socket_path}
        values = _prepare_router(values)
        if values["model_id"] is None:  # only tensor models
            asyncio.run(supervise({**values, "language_model_names": []}, LocalPlacement(values)))
            return
        if on_ray:
            ray_cluster.connect(values["ray_address"])
        values, source, config = _prepare_shards(values)
        options = options_from(RouterOptions, values)
        resolve_limits(options, config.context_tokens, values["max_batch_total_tokens"])
        adapters = [name for name, _ in values["lora_adapters"]]
        values["language_model_names"] = model_names(options, source.model_id, adapters) + adapters
        refuse_clashes(values)
        if not Path(values["tokenizer_path"] or source.directory, "tokenizer.json").exists():
            name = values["tokenizer_name"] or source.model_id
            raise FatalError(f"{name} has no tokenizer.json; --tokenizer-name can name a model that has one")
        if on_ray:
            from phalanx_launcher.supervision.ray_placement import RayPlacement  # needs the extra

            values["shard_secret"] = secrets.token_hex(32)
            asyncio.run(supervise(values, RayPlacement(values)))
        else:
            source.fetch_weights()
            asyncio.run(supervise(values, LocalPlacement(values)))


def router(settings: Values) -> NoReturn:
    if not (paths := [Path(path).resolve() for path in settings["master_shard_uds_path"]]):
        raise FatalError("a router on its own needs --master-shard-uds-path")
    if len(set(paths)) < len(paths):
        raise FatalError("--master-shard-uds-path names one socket twice")
    child_main.run("router", _prepare_router({**settings, "num_replicas": len(paths)}))


def shard(settings: Values) -> NoReturn:
    if settings["shard_uds_path"] is None:
        raise FatalError("a shard on its own needs --shard-uds-path")
    values, source, _ = _prepare_shards(settings)
    if values["rank"] >= values["num_shard"]:
        raise FatalError(f"--rank {values['rank']} must be below --num-shard {values['num_shard']}")
    source.fetch_weights()
    child_main.run("shard", values)


def doctor(settings: Values) -> NoReturn:
    raise SystemExit(0 if examine(lambda: _prepare_shards(settings)[0]) else 1)


def _prepare_router(settings: Values) -> dict[str, Any]:
    # A server with only tensor models has no replica, but this also bounds the requests of a KServe stream.
    seats = settings["max_concurrent_requests"] or REQUESTS_PER_REPLICA * (settings.get("num_replicas") or 1)
    settings = {**settings, "max_concurrent_requests": seats}
    options = options_from(RouterOptions, {**settings, "tokenizer_path": None})
    is_local = check_ports(options)
    tls = load_tls(options)
    key_file = settings["api_key_file"]
    keys = gather_keys(options.api_key, None if key_file is None else Path(key_file))
    if not is_local and not keys and not (tls and tls.client_authorities):
        logger.warning(f"anyone who can reach {options.hostname} can use this server; see --api-key")
    traces.find_destination(settings["otlp_endpoint"])
    if settings["tokenizer_config_path"] is not None:
        read_json(Path(settings["tokenizer_config_path"]))
    if options.chat_template is not None:
        ChatTemplate.read(options.chat_template, {})
    name = settings["tokenizer_name"]
    return {
        **settings,
        "api_key": keys,
        "tokenizer_path": str(locate(name, cache=settings["huggingface_hub_cache"]).directory) if name else None,
    }


def _prepare_shards(settings: Values) -> tuple[dict[str, Any], ModelSource, ModelConfig]:
    wanted_shards = settings["num_shard"] or (1 if settings["sharded"] == "false" else None)
    place_shards = ray_cluster.place_shards if settings.get("ray_address") else devices.place_shards
    device, num_shards = place_shards(settings["device"], wanted_shards, settings.get("num_replicas", 1))
    if settings["sharded"] not in (None, "true" if num_shards > 1 else "false"):
        raise FatalError(f"--sharded {settings['sharded']} does not go with --num-shard {num_shards}")
    if settings["disable_custom_kernels"]:
        if settings["kernels"] == "tuned":
            raise FatalError("--disable-custom-kernels does not go with --kernels tuned")
        settings = {**settings, "kernels": "reference"}
    if settings["cuda_graphs"] and (device == "cpu" or settings["kernels"] == "reference"):
        logger.warning("--cuda-graphs has no effect: graphs need a GPU and the tuned kernels")
    files = small_files(settings["trust_remote_code"])
    source = locate(settings["model_id"], settings["revision"], settings["huggingface_hub_cache"], files)
    config = ModelConfig(source.directory, settings["max_total_tokens"], settings["trust_remote_code"])
    config.check_num_shards(num_shards)
    if config.family is None and settings["lora_adapters"]:
        raise FatalError(f"{config.architecture} runs through transformers, which does not go with --lora-adapters")
    if settings["max_total_tokens"] is None and config.context_tokens < config.longest_context_tokens:
        longest = config.longest_context_tokens
        logger.info(
            f"serving {config.context_tokens} tokens of context; --max-total-tokens can raise that to {longest}"
        )
    found = {"device": device, "num_shard": num_shards, "model_path": str(source.directory), "revision": source.commit}
    logger.info(f"found {source.model_id}", extra=found)
    adapters = fetch_adapters(settings["lora_adapters"], settings["huggingface_hub_cache"])
    directories = [(name, str(adapter.directory)) for name, adapter in adapters.items()]
    origins = {str(each.directory): each.origin for each in (source, *adapters.values())}
    return {**settings, **found, "lora_adapters": directories, "origins": origins}, source, config
