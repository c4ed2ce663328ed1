"""A shard process: listen, meet the other ranks, load, and serve until told to stop."""

import gc
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import CHANNEL_OPTIONS, socket_address
from phalanx.internal.shard_pb2_grpc import ShardStub, add_ShardServicer_to_server
from phalanx.internal.sockets import claimed
from phalanx_shard.loading import load
from phalanx_shard.options import ShardOptions
from phalanx_shard.service import ShardService

logger = logging.getLogger(__name__)

_MAX_SOCKET_PATH_BYTES = 107
_FAREWELL_SECONDS = 0.2


def serve(options: ShardOptions) -> None:
    """Runs until an exception, which a signal handler may raise."""
    started = time.monotonic()
    meeting_path = _new_meeting_file() if options.rank == 0 else _join(options)
    service = ShardService(options.num_shard, meeting_path)
    with _listening(service, options.socket_path(options.rank)):
        try:
            shard = load(options, meeting_path)
        except BaseException as error:
            service.loaded.set_exception(error)
            raise
        gc.freeze()  # or every full collection would walk all of torch, in the middle of a step
        service.loaded.set_result(shard)
        info = shard.info
        logger.info(
            f"loaded {info.architecture} in {time.monotonic() - started:.1f} s",
            extra={"device": str(shard.device), "dtype": info.dtype, "kernels": info.kernels},
        )
        service.ended.result()


def _new_meeting_file() -> Path:
    """Anonymous memory is not bound by the size of /dev/shm, and cannot be left behind for the next start."""
    return Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('phalanx-group')}")


def _join(options: ShardOptions) -> Path:
    with grpc.insecure_channel(socket_address(options.socket_path(0)), CHANNEL_OPTIONS) as channel:
        try:
            reply = ShardStub(channel).Join(pb.JoinRequest(num_shards=options.num_shard), wait_for_ready=True)
        except grpc.RpcError as error:
            raise FatalError(f"cannot join rank 0: {error.details()}") from error
    return Path(reply.meeting_path)


@contextmanager
def _listening(service: ShardService, path: Path) -> Iterator[None]:
    if len(os.fsencode(path.absolute())) > _MAX_SOCKET_PATH_BYTES:
        raise FatalError(f"the socket path {path} is over {_MAX_SOCKET_PATH_BYTES} bytes; shorten --shard-uds-path")
    server = grpc.server(ThreadPoolExecutor(thread_name_prefix="service"), options=CHANNEL_OPTIONS)
    add_ShardServicer_to_server(service, server)
    with claimed(path):
        try:
            server.add_insecure_port(socket_address(path))
        except RuntimeError as error:
            raise FatalError(f"cannot listen on {path}: {error}") from error
        path.chmod(0o600)
        server.start()
        try:
            yield
        finally:
            server.stop(_FAREWELL_SECONDS).wait()
