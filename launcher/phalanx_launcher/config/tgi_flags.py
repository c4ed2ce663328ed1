"""Flags of TGI's launcher that are not settings here. Each is named in a warning, or refused if going on without it
would change answers or leave the server open."""

import logging
from typing import NamedTuple

import click

from phalanx.internal.errors import FatalError
from phalanx_launcher.config.settings import Given

logger = logging.getLogger(__name__)


class _Flag(NamedTuple):
    reason: str
    refused: bool = False
    is_switch: bool = False


_NO_TUNNEL = "there is no built-in tunnel"
_ROPE = "set rope_scaling in the model's config.json instead"
_NO_RENDEZVOUS = "shards meet over their Unix sockets"

FLAGS = {
    "rope_scaling": _Flag(_ROPE, refused=True),
    "rope_factor": _Flag(_ROPE, refused=True),
    "weights_cache_override": _Flag("give the directory to --model-id instead", refused=True),
    "ngrok": _Flag(_NO_TUNNEL, refused=True, is_switch=True),
    "ngrok_authtoken": _Flag(_NO_TUNNEL),
    "ngrok_edge": _Flag(_NO_TUNNEL),
    "waiting_served_ratio": _Flag("waiting requests join any step that has room"),
    "enable_prefill_logprobs": _Flag("prompt logprobs are always available", is_switch=True),
    "master_addr": _Flag(_NO_RENDEZVOUS),
    "master_port": _Flag(_NO_RENDEZVOUS),
    "usage_stats": _Flag("no usage statistics are ever sent"),
    "env": _Flag("see phalanx --version and /info", is_switch=True),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options() -> list[click.Option]:
    return [
        click.Option([_flag(name), "-e"], is_flag=True)  # containers preset ENV to other things
        if name == "env"
        else click.Option([_flag(name)], is_flag=flag.is_switch, envvar=name.upper())
        for name, flag in FLAGS.items()
    ]


def report(given: Given) -> None:
    for name, flag in FLAGS.items():
        if not given.get(name):
            continue
        if flag.refused:
            raise FatalError(f"{_flag(name)} (or {name.upper()}) is not supported: {flag.reason}")
        logger.warning(f"{_flag(name)} has no effect: {flag.reason}")
