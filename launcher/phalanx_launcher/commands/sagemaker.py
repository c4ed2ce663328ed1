"""The `phalanx sagemaker` commands."""

import json

import click

from phalanx.internal.errors import FatalError
from phalanx_launcher.telemetry import logs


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
    from phalanx_launcher.artifacts import staging  # its imports would slow down the other commands

    logs.configure("stage", "info", as_json=False)
    try:
        click.echo(json.dumps(staging.stage(model, destination, revision, options), indent=2))
    except FatalError as error:
        raise click.ClickException(str(error)) from error
