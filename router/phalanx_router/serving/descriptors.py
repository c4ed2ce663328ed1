"""The limit on open files, and how many connections it leaves room for."""

import logging
import resource
from contextlib import suppress

logger = logging.getLogger(__name__)

_RESERVED = 256  # for shards, workers, grammar trials and files
GRPC_HEADROOM = 2  # gRPC's connections are shed only after they have been accepted
_FILES_PER_CONNECTION = 1 + GRPC_HEADROOM  # HTTP and gRPC
_FEWEST_CONNECTIONS = 16
_MOST_USEFUL = 1 << 20  # the hard limit may be infinite, which no kernel grants


def make_room_for_connections(wanted: int) -> int:
    """Raises the soft limit, which is often 1,024. Returns how many connections of each kind may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_USEFUL if hard == resource.RLIM_INFINITY else hard
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < most:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            soft = most
    if (room := max(_FEWEST_CONNECTIONS, (soft - _RESERVED) // _FILES_PER_CONNECTION)) < wanted:
        needed = _RESERVED + _FILES_PER_CONNECTION * wanted
        logger.warning(
            f"--max-connections is lowered to {room}: {wanted} need {needed} open files, and the limit is {soft} "
            "(ulimit -Hn)"
        )
    return min(room, wanted)
