"""The rendezvous of a process group: an in-memory file or a TCP store, which rank 0 opens and the others ask for."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import grpc
import psutil
from torch import distributed

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import channel_options, credentials, host_of
from phalanx.internal.shard_pb2_grpc import ShardStub
from phalanx_shard.options import ShardOptions


@dataclass(frozen=True)
class TcpRendezvous:
    """For ranks on several hosts."""

    own_host: str
    store_host: str
    store_port: int
    listener: int | None = None  # rank 0's descriptor; left to itself, the store would listen on every address

    def open_store(self, timeout: timedelta) -> "distributed.Store":  # type: ignore[name-defined]
        return distributed.TCPStore(  # type: ignore[attr-defined]
            self.store_host,
            self.store_port,
            is_master=self.listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=self.listener,
        )

    @property
    def interface(self) -> str:
        interfaces = psutil.net_if_addrs().items()
        return next(name for name, entries in interfaces if any(each.address == self.own_host for each in entries))


Rendezvous = Path | TcpRendezvous  # a path is of an in-memory file, for ranks on one host


def open_rendezvous(options: ShardOptions) -> tuple[Rendezvous, pb.JoinReply]:
    """Also returns what rank 0 tells the others."""
    addresses = options.addresses
    if options.rank > 0:
        reply = _join(options)
        if reply.rendezvous_path:
            return Path(reply.rendezvous_path), reply
        return TcpRendezvous(host_of(addresses[options.rank]), host_of(addresses[0]), reply.store_port), reply
    if len(options.neighbours) == options.num_shard:
        # Anonymous memory is not bound by the size of /dev/shm, and cannot be left behind for the next start.
        path = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('phalanx-group')}")
        return path, pb.JoinReply(rendezvous_path=str(path))
    host = host_of(addresses[0])
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TcpRendezvous(host, host, port, listener.detach()), pb.JoinReply(store_port=port)


def _join(options: ShardOptions) -> pb.JoinReply:
    address, request = options.addresses[0], pb.JoinRequest(num_shards=options.num_shard)
    with grpc.insecure_channel(address, channel_options(address)) as channel:
        try:
            reply: pb.JoinReply = ShardStub(channel).Join(
                request, wait_for_ready=True, metadata=credentials(options.shard_secret)
            )
        except grpc.RpcError as error:
            raise FatalError(f"cannot join rank 0: {error.details()}") from error
    return reply
