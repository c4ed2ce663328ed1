"""`phalanx sagemaker`: getting a model to where a SageMaker endpoint can load it."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import click
import javaproperties

from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json, weight_files
from phalanx_launcher import logs, model_store, s3
from phalanx_launcher.model_store import PROPERTIES_FILE, Property

_MOUNT = "/opt/ml/model"
_ABOUT_THE_SOURCE = ("option.model_id", "option.revision")


@click.group()
def sagemaker() -> None:
    """Prepare a model for Amazon SageMaker."""


@sagemaker.command()
@click.argument("model")
@click.argument("destination", required=False)
@click.option("--revision", help="The model's branch, tag or commit on the Hub.")
@click.option("--option", "options", metavar="NAME=VALUE", multiple=True, help="Sets option.NAME. May be repeated.")
def stage(model: str, destination: str | None, revision: str | None, options: tuple[str, ...]) -> None:
    """Upload MODEL, a Hub id or a directory, to the S3 prefix DESTINATION, and print what CreateModel takes.

    A MODEL that is in S3 already stays where it is.
    """
    logs.configure("stage", "info", as_json=False)
    try:
        properties = _parse(options)
        if model.startswith(s3.SCHEME):
            prefix = _pass_through(model, destination, revision, properties)
        elif destination is None:
            raise click.UsageError("a model that is not in S3 needs a DESTINATION")
        else:
            prefix = s3.Prefix.parse(destination)
            _upload(model, revision, properties, prefix)
            properties = {}
    except FatalError as error:
        raise click.ClickException(str(error)) from error
    source = {"S3Uri": str(prefix), "S3DataType": "S3Prefix", "CompressionType": "None"}
    variables = {key.upper().replace(".", "_"): value for key, (value, _) in properties.items()}
    container = {"ModelDataSource": {"S3DataSource": source}, "Environment": {"HF_MODEL_ID": _MOUNT, **variables}}
    click.echo(json.dumps(container, indent=2))


def _parse(options: tuple[str, ...]) -> dict[str, Property]:
    properties = {}
    for option in options:
        name, _, value = (part.strip() for part in option.partition("="))
        key = f"option.{name.removeprefix('option.')}"
        if not name.removeprefix("option.").isidentifier() or not value or key in _ABOUT_THE_SOURCE:
            raise FatalError(f"--option {option} must be NAME=VALUE, and neither model_id nor revision")
        properties[key] = Property(value, f"--option {name}")
    return model_store.normalized(properties)


def _pass_through(
    model: str, destination: str | None, revision: str | None, properties: Mapping[str, Property]
) -> s3.Prefix:
    if revision is not None:
        raise FatalError(f"--revision is for the Hub, and {model} is in S3")
    model_store.to_settings(properties)
    prefix = s3.Prefix.parse(model)
    if not prefix.objects().keys() & {"config.json", PROPERTIES_FILE}:
        raise FatalError(f"{prefix} has neither config.json nor {PROPERTIES_FILE}")
    if destination is not None:
        click.echo(f"{prefix} is in S3 already, so nothing is uploaded to {destination}", err=True)
    return prefix


def _upload(model: str, revision: str | None, given: Mapping[str, Property], prefix: s3.Prefix) -> None:
    """Whatever the server would refuse is refused before the weights are moved."""
    from phalanx_launcher import download  # these would slow down the other commands
    from phalanx_shard.adapter_config import CONFIG_FILE, WEIGHT_FILE
    from phalanx_shard.config import ModelConfig

    present = prefix.objects()
    own = model_store.read_properties(Path(model).expanduser())  # a Hub id has none
    properties = {key: own[key] for key in own if key not in _ABOUT_THE_SOURCE} | dict(given)
    settings = model_store.to_settings(properties)
    trusts_code = settings.get("trust_remote_code", False)
    patterns = download.SMALL_FILES + ["*.py"] * trusts_code
    source = download.locate(model, revision, files=patterns)
    directory = source.directory
    if trusts_code:  # which is for the endpoint to run, and not for this machine
        read_json(directory / "config.json")
    else:
        ModelConfig(directory)
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    paths.append(directory / settings.get("chat_template", ""))
    if not (directory / "tokenizer.json").exists() and "tokenizer_name" not in settings:
        raise FatalError(f"{model} has no tokenizer.json; --option tokenizer=ID can name a model that has one")
    paths += [each / name for each in model_store.adapter_directories(directory) for name in (CONFIG_FILE, WEIGHT_FILE)]
    paths = [path for path in paths if path.is_file() and path.is_relative_to(directory)] + weight_files(directory)
    files = {str(path.relative_to(directory)): path for path in paths}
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
