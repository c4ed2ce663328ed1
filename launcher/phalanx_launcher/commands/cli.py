"""The `phalanx` command."""

import logging
import signal
import sys
from collections.abc import Mapping
from typing import Any

import click

from phalanx import __version__
from phalanx.internal.errors import FatalError
from phalanx.internal.settings.server import TelemetrySettings
from phalanx_launcher.commands.bench.command import bench
from phalanx_launcher.commands.sagemaker import sagemaker
from phalanx_launcher.commands.terminal import chat, generate
from phalanx_launcher.config import model_repository, tgi_flags
from phalanx_launcher.config.flags import SettingsCommand, given_values
from phalanx_launcher.config.settings import build
from phalanx_launcher.telemetry import logs

logger = logging.getLogger(__name__)

_COMMAND_GROUPS = {
    "Run a server": {
        "serve": "Serve a language model, a repository of tensor models, or both.",
        "doctor": "Check this machine, and whether a model fits.",
        "sagemaker": "Prepare a model for Amazon SageMaker.",
    },
    "Use a running server": {
        "generate": "Stream the answer to one prompt.",
        "chat": "Hold a conversation.",
        "bench": "Measure throughput and latency.",
    },
    "Run a server's parts yourself": {"router": "Only the router.", "shard": "Only one shard."},
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(9), text) for name, text in commands.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Flags with no command mean `serve`, so that a TGI command line needs only the program's name changed."""
        if args and args[0].startswith("-") and args[0] not in ("--version", *ctx.help_option_names):
            args = ["serve", *args]
        elif args[:1] == ["djl-serving"]:  # how the SageMaker SDK starts a container
            args = ["serve", *args[1:]]
        return super().parse_args(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="phalanx")
def main() -> None:
    """An inference server for language models and tensor models. Start with `phalanx serve`."""


@main.command(cls=SettingsCommand)
def serve(**parsed: Any) -> None:
    """Download a model, and serve it with a router and its shards. Or serve a repository of tensor models.

    \b
    phalanx serve                            a small model, to try it out
    phalanx serve --model-id ORG/NAME        on all visible GPUs, or the CPU
    phalanx serve --model-repository DIR     ONNX and torch models
    """
    _launch("serve", parsed)


@main.command(cls=SettingsCommand)
def router(**parsed: Any) -> None:
    """Run only the router, in front of shards that were started separately."""
    _launch("router", parsed)


@main.command(cls=SettingsCommand)
def shard(**parsed: Any) -> None:
    """Run only one shard."""
    _launch("shard", parsed)


@main.command(cls=SettingsCommand)
def doctor(**parsed: Any) -> None:
    """Report on this machine, say whether a model fits, and run the self-check."""
    _launch("doctor", parsed)


main.add_command(generate)
main.add_command(chat)
main.add_command(bench)
main.add_command(sagemaker)


def _launch(command: str, parsed: Mapping[str, Any]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if command == "serve":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there are shards to restart
    given = given_values(click.get_current_context(), parsed)
    telemetry = build(TelemetrySettings, given)
    logs.configure("launcher" if command == "serve" else command, telemetry.log_level, telemetry.json_output)
    try:
        tgi_flags.report(given)
        if "model_store" in given:
            from phalanx_launcher.config import model_store

            given = model_store.apply(given)
        settings = model_repository.settings_for(given)
        from phalanx_launcher.commands import launch  # its imports would slow down the client commands

        getattr(launch, command)(settings)
    except FatalError as error:
        logger.error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        logger.info("stopped before it was ready")
