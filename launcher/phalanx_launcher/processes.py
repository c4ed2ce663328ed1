"""Being a router or a shard process, on its own or as the launcher's child.

A child's standard input is a socket to the launcher. Its settings come down it as one line of JSON, its cause of
death goes back up it, and when it closes, because the launcher wants that or has been killed, the child leaves.
"""

import json
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from phalanx.internal.errors import FatalError
from phalanx_launcher import logs, traces
from phalanx_launcher.settings import Values, options_from
from phalanx_launcher.welcome import announce
from phalanx_router.options import RouterOptions
from phalanx_shard.options import ShardOptions

logger = logging.getLogger("phalanx_launcher")


def run(role: str, values: Values, launcher: socket.socket | None = None) -> NoReturn:
    name = role if role == "router" else f"shard {values['rank']}"
    logs.configure(name, values["log_level"], values["json_output"])
    flush = traces.configure(role, values["otlp_endpoint"], values["otlp_service_name"])
    if launcher is not None:
        threading.Thread(target=_leave_with, args=(launcher, values["private_directory"], flush), daemon=True).start()
    try:
        (_run_router if role == "router" else _run_shard)(values)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        if not isinstance(error, FatalError):
            logger.exception("unexpected error")
        cause = str(error) if isinstance(error, FatalError) else f"{type(error).__name__}: {error}"
        if launcher is None:
            logger.error(cause)
        else:
            launcher.sendall(cause.encode(errors="replace"))
        _leave(1, flush)
    _leave(0, flush)


def _run_router(values: Values) -> None:
    from phalanx_router import server

    server.serve(options_from(RouterOptions, values), partial(announce, values))


def _run_shard(values: Values) -> None:
    from phalanx_shard import server

    server.serve(options_from(ShardOptions, values))


def _leave(status: int, flush: Callable[[], None]) -> NoReturn:
    """An orderly exit would wait for threads that may be stuck in a collective."""
    flush()
    sys.stdout.flush()
    os._exit(status)


def _leave_with(launcher: socket.socket, private_directory: str, flush: Callable[[], None]) -> NoReturn:
    try:
        launcher.recv(1)
    finally:
        shutil.rmtree(private_directory, ignore_errors=True)  # a killed launcher cannot
        _leave(0, flush)


def _main() -> NoReturn:
    role = sys.argv[1]
    # Service managers signal every process at once, and shards have to outlast the router's draining.
    signal.signal(signal.SIGTERM, signal.default_int_handler if role == "router" else signal.SIG_IGN)
    launcher = socket.socket(fileno=sys.stdin.fileno())
    if not (line := launcher.makefile("rb").readline()):
        sys.exit()
    run(role, json.loads(line), launcher)


if __name__ == "__main__":
    _main()
