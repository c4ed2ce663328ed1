"""Being a router or a shard, on its own or as the launcher's child, or the worker of a tensor model."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from phalanx.internal.errors import FatalError
from phalanx_launcher.config.settings import Values, options_from
from phalanx_launcher.supervision.control_channel import ControlChannel, Inbox
from phalanx_launcher.supervision.placement import shard_name
from phalanx_launcher.telemetry import logs, traces
from phalanx_router.options import RouterOptions
from phalanx_shard.options import ShardOptions

logger = logging.getLogger("phalanx_launcher")


def run(role: str, values: Values, lifeline: ControlChannel | None = None) -> NoReturn:
    name = shard_name(values) if role == "shard" else f"{role} {values['label']}" if role == "worker" else role
    logs.configure(name, values["log_level"], values["json_output"])
    # A tensor model's spans are all the router's.
    flush = (
        (lambda: None)
        if role == "worker"
        else traces.configure(role, values["otlp_endpoint"], values["otlp_service_name"])
    )
    inbox: Inbox = SimpleQueue()
    if lifeline is not None:
        threading.Thread(
            target=_listen, args=(lifeline, inbox, values.get("private_directory"), flush), daemon=True
        ).start()
    try:
        if role == "router":
            _run_router(values, lifeline, inbox)
        elif role == "worker":
            _run_worker(values)
        else:
            _run_shard(values)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        if not (understood := isinstance(error, FatalError)):
            logger.exception("unexpected error")
        cause = str(error) if understood else f"{type(error).__name__}: {error}"
        if lifeline is None:
            logger.error(cause)
        else:
            lifeline.send(failure=cause, understood=understood)
        _leave(1, flush)
    _leave(0, flush)


def _run_router(values: Values, lifeline: ControlChannel | None, inbox: Inbox) -> None:
    from phalanx_launcher.supervision.router_supervision import Supervised, Unsupervised
    from phalanx_router import server

    supervision = Unsupervised(values) if lifeline is None else Supervised(values, lifeline, inbox)
    server.serve(options_from(RouterOptions, values), supervision)


def _run_shard(values: Values) -> None:
    if "tcp_addresses" in values:
        from phalanx_launcher.artifacts.host_files import fetch_on_this_host

        values = fetch_on_this_host(values)
    # Streams wait for a restarting shard, and collecting while torch is imported takes long and frees nothing.
    gc.disable()
    from phalanx_shard import server

    gc.freeze()
    gc.enable()
    server.serve(options_from(ShardOptions, values))


def _run_worker(values: Values) -> None:
    from phalanx_shard.tensor_worker import server

    server.serve(Path(values["model_file"]), values["config"], values["tensor_device"], Path(values["socket_path"]))


def _leave(status: int, flush: Callable[[], None]) -> NoReturn:
    """An orderly exit would wait for threads that may be stuck in a collective."""
    flush()
    sys.stdout.flush()
    os._exit(status)


def _listen(
    lifeline: ControlChannel, inbox: Inbox, private_directory: str | None, flush: Callable[[], None]
) -> NoReturn:
    try:
        for message in lifeline.messages:
            inbox.put(message)
    finally:
        if private_directory is not None:  # a shard in a cluster has none
            shutil.rmtree(private_directory, ignore_errors=True)  # a killed launcher cannot
        _leave(0, flush)


def _main() -> NoReturn:
    role = sys.argv[1]
    # Service managers signal every process at once, and shards have to outlast the router's draining.
    signal.signal(signal.SIGTERM, signal.default_int_handler if role == "router" else signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lifeline = ControlChannel()
    if (values := next(lifeline.messages, None)) is None:
        sys.exit()
    run(role, values, lifeline)


if __name__ == "__main__":
    _main()
