"""Binding ports, with errors that name the flag. Light enough for the launcher to try them before it downloads."""

import ipaddress
import socket
from contextlib import ExitStack

from phalanx.internal.errors import FatalError
from phalanx_router.options import RouterOptions


def bind(hostname: str, port: int, flag: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise FatalError(f"cannot listen on {host_and_port(hostname, port)} (--hostname, {flag}): {error}") from error


def check_ports(options: RouterOptions) -> bool:
    """Holds them all at once, so that two flags with one port are caught too. Says whether they are on loopback."""
    ports = {"--port": options.port, "--grpc-port": options.grpc_port, "--prometheus-port": options.prometheus_port}
    with ExitStack() as stack:
        bound = [
            stack.enter_context(bind(options.hostname, port, flag)) for flag, port in ports.items() if port is not None
        ]
        return ipaddress.ip_address(bound[0].getsockname()[0]).is_loopback


def host_and_port(hostname: str, port: int) -> str:
    return f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"
