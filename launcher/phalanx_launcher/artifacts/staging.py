"""Getting a model to where a SageMaker endpoint can load it. What a server would refuse is refused before uploading."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import javaproperties

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json, stays_inside, weight_files
from phalanx.internal.settings.models import LanguageModelSettings
from phalanx_launcher.artifacts import s3
from phalanx_launcher.artifacts.download import locate, small_files
from phalanx_launcher.artifacts.ranked_tokenizers import find_ranked
from phalanx_launcher.artifacts.word_pieces import has_word_pieces
from phalanx_launcher.config import model_store
from phalanx_launcher.config.model_store import PROPERTIES_FILE, Property
from phalanx_launcher.config.settings import build
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.lora.adapter_config import CONFIG_FILE, WEIGHT_FILE

logger = logging.getLogger(__name__)

_MOUNT = "/opt/ml/model"
_ABOUT_THE_SOURCE = ("option.model_id", "option.revision")


def stage(model: str, destination: str | None, revision: str | None, options: Iterable[str]) -> dict[str, Any]:
    """Returns a ContainerDefinition without its image."""
    properties, environment = _parse(options), {"HF_MODEL_ID": _MOUNT}
    if model.startswith(s3.SCHEME):
        model_store.to_settings(properties)
        prefix = _check_in_place(model, revision)
        environment |= {key.upper().replace(".", "_"): value for key, (value, _) in properties.items()}
        if destination is not None:
            logger.info(f"{prefix} is in S3 already, so nothing is uploaded to {destination}")
    elif destination is None:
        raise FatalError("a model that is not in S3 needs a DESTINATION")
    else:
        prefix = s3.Prefix.parse(destination)
        _upload(model, revision, properties, prefix)
    source = {"S3Uri": str(prefix), "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {"ModelDataSource": {"S3DataSource": source}, "Environment": environment}


def _parse(options: Iterable[str]) -> dict[str, Property]:
    properties: dict[str, Property] = {}
    for option in options:
        name, _, value = (part.strip() for part in option.removeprefix("option.").partition("="))
        if not name.isidentifier() or not value:
            raise FatalError(f"--option {option} is not of the form NAME=VALUE")
        properties |= model_store.normalized({f"option.{name}": Property(value, f"--option {name}")})
    if properties.keys() & _ABOUT_THE_SOURCE:
        raise FatalError("MODEL and --revision choose the model, and --option cannot")
    return properties


def _check_in_place(model: str, revision: str | None) -> s3.Prefix:
    if revision is not None:
        raise FatalError(f"--revision is for the Hub, and {model} is in S3")
    prefix = s3.Prefix.parse(model)
    if "config.json" not in prefix.objects():
        raise FatalError(f"{prefix} has no config.json")
    return prefix


def _upload(model: str, revision: str | None, given: Mapping[str, Property], prefix: s3.Prefix) -> None:
    present = prefix.objects()
    own = model_store.read_properties(Path(model).expanduser())  # a Hub id has none
    properties = {key: own[key] for key in own if key not in _ABOUT_THE_SOURCE} | dict(given)
    settings = build(LanguageModelSettings, model_store.to_settings(properties))
    patterns = small_files(settings.trust_remote_code)
    source = locate(model, revision, files=patterns)
    if settings.trust_remote_code:  # which is for the endpoint to run, and not for this machine
        read_json(source.directory / "config.json")
    else:
        ModelConfig(source.directory)
    files = _artifacts(source.directory, patterns, settings)
    # SageMaker would copy them to every instance, and an old index would hide the new weights.
    if strays := present.keys() - {*files, PROPERTIES_FILE}:
        raise FatalError(f"{prefix} holds other files, such as {min(strays)}; choose an empty prefix")
    source.fetch_weights()
    with tempfile.NamedTemporaryFile("w") as file:
        pairs = {key: value for key, (value, _) in properties.items()}
        file.write(javaproperties.dumps(pairs, comments="The model is beside this file.", timestamp=False))
        file.flush()
        # Without these two, a prefix is not taken for a model, so they go last.
        last = {"config.json": files.pop("config.json"), PROPERTIES_FILE: Path(file.name)}
        prefix.upload(files)
        prefix.upload(last)


def _artifacts(directory: Path, patterns: list[str], settings: LanguageModelSettings) -> dict[str, Path]:
    """The files that a server would read, by name."""
    tokenizer, template = settings.tokenizer_name or "", settings.chat_template
    if not (
        tokenizer or (directory / "tokenizer.json").exists() or find_ranked(directory) or has_word_pieces(directory)
    ):
        raise FatalError(f"{directory} has no tokenizer.json; --option tokenizer=ID can name a model that has one")
    if template and not (stays_inside(str(template)) and (directory / template).is_file()):
        raise FatalError(f"option.chat_template must be the name of a file in {directory}, to be uploaded with it")
    roots = [directory, directory / tokenizer] if stays_inside(tokenizer) else [directory]
    paths = [path for root in roots for pattern in patterns for path in root.glob(pattern)]
    for adapter in model_store.adapter_directories(directory):
        paths += [path for name in (CONFIG_FILE, WEIGHT_FILE) for path in adapter.glob(name)]
    paths += weight_files(directory) + ([directory / template] if template else [])
    return {str(path.relative_to(directory)): path for path in paths}
