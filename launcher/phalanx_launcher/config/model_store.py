"""The contract of DJL Serving's and SageMaker's containers: from --model-store and their variables to settings."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
import javaproperties

from phalanx.internal.errors import FatalError
from phalanx_launcher.config.settings import SETTINGS, Given

logger = logging.getLogger(__name__)

PROPERTIES_FILE = "serving.properties"
ADAPTERS_DIRECTORY = "adapters"


class Property(NamedTuple):
    value: str
    origin: str  # as the user wrote its name, for messages


class _Meaning(NamedTuple):
    setting: str
    spellings: Mapping[str, str | None] = {}  # ours for theirs; None leaves the setting's default


_MEANINGS = {
    "option.model_id": _Meaning("model_id"),
    "option.revision": _Meaning("revision"),
    "option.trust_remote_code": _Meaning("trust_remote_code"),
    "option.served_model_name": _Meaning("served_model_name"),
    "option.tokenizer": _Meaning("tokenizer_name"),
    "option.chat_template": _Meaning("chat_template"),
    "option.dtype": _Meaning("dtype"),
    "option.quantize": _Meaning("quantize"),
    "option.tensor_parallel_degree": _Meaning("num_shard", {"max": None, "0": None}),  # SM_NUM_GPUS is 0 on a CPU
    "option.gpu_memory_utilization": _Meaning("cuda_memory_fraction"),
    "option.max_model_len": _Meaning("max_total_tokens"),
    "option.max_rolling_batch_size": _Meaning("max_batch_size"),
    "option.max_rolling_batch_prefill_tokens": _Meaning("max_batch_prefill_tokens"),
    "option.enforce_eager": _Meaning("cuda_graphs", {"true": "0", "false": None}),
    "option.enable_prefix_caching": _Meaning("prefix_cache_tokens", {"true": None, "false": "0"}),
    "option.tgi_compat": _Meaning("dialect", {"true": "djl-tgi", "false": "djl"}),
    "job_queue_size": _Meaning("max_concurrent_requests"),
}
_PATH_SETTINGS = ("model_id", "tokenizer_name", "chat_template")
_OLDER_KEYS = {"option.s3url": "option.model_id", "option.model": "option.model_id"}
# Later ones win, and OPTION_* wins over all.
_VARIABLES = {
    "HF_MODEL_ID": "option.model_id",
    "HF_MODEL_REVISION": "option.revision",
    "HF_REVISION": "option.revision",
    "HF_MODEL_QUANTIZE": "option.quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "option.trust_remote_code",
    "SM_NUM_GPUS": "option.tensor_parallel_degree",
    "TENSOR_PARALLEL_DEGREE": "option.tensor_parallel_degree",
}

_NO_CODE = "Phalanx runs no custom handlers"
_ROPE = "set it in the model's config.json instead"
_STREAMS = 'a request asks for a stream with "stream": true, and option.tgi_compat makes that server-sent events'
# Going on without these would change answers, unless the value matches the pattern.
_REFUSED = {
    "option.entrypoint": (r"djl_python\..*", _NO_CODE),
    "option.task": ("text-generation", "Phalanx generates text"),
    "option.output_formatter": ("json", _STREAMS),
    "option.enable_streaming": ("false", _STREAMS),
    "option.load_in_8bit": ("false", "option.quantize=int8 is the nearest"),
    "option.load_in_4bit": ("false", "option.quantize=int8 is the nearest"),
    "option.rope_scaling": ("", _ROPE),
    "option.rope_theta": ("", _ROPE),
    "option.hf_overrides": ("", _ROPE),
}


def apply(given: Given) -> Given:
    """Fill in the settings that neither a flag nor a variable of Phalanx's own has given."""
    store = _find_model_directory(Path(given["model_store"]).expanduser().absolute())
    found: dict[str, Any] = {"dialect": "djl", "port": 8080}
    if port := os.environ.get("SAGEMAKER_BIND_TO_PORT"):
        found["port"] = _converted("port", Property(port, "SAGEMAKER_BIND_TO_PORT"))
    found |= to_settings(_from_environment() | read_properties(store))
    for name in _PATH_SETTINGS:
        if name in found and os.path.exists(store / found[name]):  # noqa: PTH110 - takes names that are too long
            found[name] = str(store / found[name])
    if "model_id" not in given and found.get("model_id", str(store)) == str(store):
        if not (store / "config.json").exists():
            raise FatalError(
                f"{store} has no config.json, and neither option.model_id nor HF_MODEL_ID names another model"
            )
        found = {"model_id": str(store), "served_model_name": store.name} | found
    found["lora_adapters"] = tuple(f"{path.name}={path}" for path in adapter_directories(store))
    return {**found, **given}


def adapter_directories(store: Path) -> list[Path]:
    return sorted(path for path in store.glob(f"{ADAPTERS_DIRECTORY}/[!.]*") if path.is_dir())


def read_properties(store: Path) -> dict[str, Property]:
    if (handler := store / "model.py").exists():  # DJL's default option.entryPoint
        raise FatalError(f"{handler} is not supported: {_NO_CODE}")
    if not (path := store / PROPERTIES_FILE).exists():
        return {}
    try:
        # Java's own encoding is Latin-1, and bytes beyond ASCII are mostly in comments.
        pairs = javaproperties.loads(path.read_text("utf-8-sig", errors="replace"))
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot read {path}: {error}") from error
    for key in pairs:
        if not re.fullmatch(r"[\w.-]+", key):
            raise FatalError(f"{path} must be KEY=VALUE lines in UTF-8, and has the key {key[:40]!r}")
    return normalized({key: Property(value, f"{key} in {path}") for key, value in pairs.items()})


def normalized(properties: Mapping[str, Property]) -> dict[str, Property]:
    """An empty value is no value. Java would keep the spaces after one, which nobody means."""
    return {
        _OLDER_KEYS.get(key.lower(), key.lower()): Property(value.strip(), origin)
        for key, (value, origin) in properties.items()
        if value.strip()
    }


def to_settings(properties: Mapping[str, Property]) -> dict[str, Any]:
    """Refuses or names the properties that have no setting. Those may be secrets, so their values are not quoted."""
    settings = {}
    for key, (value, origin) in properties.items():
        if meaning := _MEANINGS.get(key):
            if "true" in meaning.spellings and value.lower() not in meaning.spellings:
                raise FatalError(f"{origin} must be true or false, not {value!r}")
            if (ours := meaning.spellings.get(value.lower(), value)) is not None:
                settings[meaning.setting] = _converted(meaning.setting, Property(ours, origin))
        elif key in _REFUSED and not re.fullmatch(_REFUSED[key][0], value.lower()):
            raise FatalError(f"{origin} is not supported: {_REFUSED[key][1]}")
        else:
            logger.warning(f"{origin} has no effect")
    return settings


def _converted(name: str, given: Property) -> Any:
    if not given.value.isprintable():  # in Java's syntax, C:\new has a line break
        raise FatalError(f"{given.origin} has a control character: {given.value!r}")
    try:
        return SETTINGS[name].parse(given.value)
    except click.BadParameter as error:
        raise FatalError(f"{given.origin}: {error.message}") from error


def _from_environment() -> dict[str, Property]:
    keys = _VARIABLES | {name: name.removeprefix("SERVING_") for name in os.environ if name.startswith("SERVING_")}
    keys |= {name: name.replace("_", ".", 1) for name in os.environ if name.startswith("OPTION_")}
    properties: dict[str, Property] = {}
    for name, key in keys.items():
        properties |= normalized({key: Property(os.environ.get(name, ""), name)})
    return properties


def _find_model_directory(store: Path) -> Path:
    """The store itself, or the one model in it: archives are often made with a directory at the top."""
    if not store.is_dir():
        raise FatalError(f"--model-store {store} is not a directory")
    models = [path for path in sorted(store.glob("[!.]*")) if _holds_a_model(path)]
    if _holds_a_model(store) or not models:
        return store
    if len(models) > 1:
        raise FatalError(f"{store} holds several models ({', '.join(path.name for path in models)}); a server has one")
    return models[0]


def _holds_a_model(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in (PROPERTIES_FILE, "config.json"))  # noqa: PTH113
