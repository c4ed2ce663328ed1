"""What --model-repository means for the other settings, and what can be refused before anything starts."""

import logging
from collections.abc import Callable
from pathlib import Path

from phalanx.internal.errors import FatalError
from phalanx_launcher.config.devices import place_shards
from phalanx_launcher.config.settings import SETTINGS, Values

logger = logging.getLogger(__name__)

_PAYLOAD_LIMIT = 32 << 20  # 50 images of 224 by 224 pixels, as float32
_OWN_SECTION = "Tensor models"
_SECTIONS_THAT_APPLY = (_OWN_SECTION, "Listening", "Access", "Logs and traces")
_OTHERS_THAT_APPLY = {"device", "payload_limit", "step_timeout", "max_restarts", "restart_window"}
_OTHERS_THAT_APPLY |= {"graceful_termination_timeout", "validation_workers", "max_concurrent_requests"}


def apply(settings: Values, is_given: Callable[[str], bool]) -> Values:
    """In the result, a model_id of None means that there is no language model."""
    given = [(section, each) for section in SETTINGS for each in SETTINGS[section] if each.name in settings]
    given = [(section, each) for section, each in given if is_given(each.name)]
    if settings["model_repository"] is None:
        for section, setting in given:
            if section == _OWN_SECTION:
                raise FatalError(f"{setting.flags[0]} needs --model-repository")
        return settings
    directory = Path(settings["model_repository"]).expanduser().absolute()
    if not settings["model_repository"] or not directory.is_dir():
        raise FatalError(f"--model-repository {settings['model_repository']} is not a directory")
    for path in [*directory.glob("*/config.pbtxt"), *directory.glob("META.json")]:  # Triton's and Navi's
        logger.warning(f"{path} has no effect: versions, names and batching are set in a model's config.yaml")
    changes = {
        "model_repository": str(directory),
        "tensor_device": place_shards(settings["device"], 1)[0],
        "payload_limit": settings["payload_limit"] if is_given("payload_limit") else _PAYLOAD_LIMIT,
    }
    if is_given("model_id") or is_given("model_store"):
        return {**settings, **changes}
    for section, setting in given:
        if section not in _SECTIONS_THAT_APPLY and setting.name not in _OTHERS_THAT_APPLY:
            logger.warning(f"{setting.flags[0]} has no effect: it is for a language model, and there is no --model-id")
    return {**settings, **changes, "model_id": None, "num_replicas": 0}


def refuse_clashes(settings: Values) -> None:
    if settings["model_repository"] is not None:
        for path in Path(settings["model_repository"]).glob("*/"):
            if path.name in settings["language_model_names"]:
                raise FatalError(f"--model-repository has {path.name}, which is also a name of the language model")
