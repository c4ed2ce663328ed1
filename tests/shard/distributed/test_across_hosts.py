"""What shards do differently in a cluster, on loopback. `make test-cluster` has the rest."""

import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import grpc
import pytest
import torch

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.protocol import credentials
from phalanx.internal.shard_pb2_grpc import ShardStub, add_ShardServicer_to_server
from phalanx_shard.distributed.gloo_group import GlooProcessGroup
from phalanx_shard.distributed.process_group import TorchProcessGroup
from phalanx_shard.distributed.rendezvous import TcpRendezvous
from phalanx_shard.kernels.cpu.collectives import SharedMemoryProcessGroup
from phalanx_shard.service import SecretInterceptor, ShardService
from tests.support.in_process import load
from tests.support.scenario import play

HOST = "127.0.0.1"


def tcp_rendezvous(count):
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return [TcpRendezvous(HOST, HOST, port, listener.detach())] + [TcpRendezvous(HOST, HOST, port)] * (count - 1)


def test_ranks_on_three_hosts_compute_the_same_bits_as_on_one(tiny_mixtral, tmp_path):
    def results(rendezvous, kind):
        def run(rank):
            settings = {"device": "cpu", "kernels": "tuned", "shard_threads": 2, "max_batch_total_tokens": 1024}
            shard = load(tiny_mixtral, rendezvous[rank], num_shard=3, rank=rank, **settings)
            assert isinstance(shard.runner.group, kind)
            return shard

        with ThreadPoolExecutor(3) as pool:
            return next(pool.map(play, list(pool.map(run, range(3)))))

    (tmp_path / "rendezvous").touch()
    assert results(tcp_rendezvous(3), GlooProcessGroup) == results(
        [tmp_path / "rendezvous"] * 3, SharedMemoryProcessGroup
    )


def test_nccl_is_held_to_the_interface_of_the_clusters_address(monkeypatch):
    monkeypatch.setattr("os.environ", environment := {})
    monkeypatch.setattr(torch.distributed, "init_process_group", start := Mock())
    group = TorchProcessGroup(0, 1, tcp_rendezvous(1)[0], torch.device("cuda", 0))
    assert environment == {"NCCL_SOCKET_IFNAME": "=lo"} and start.call_args.args == ("nccl",)
    assert group.ranks_where(True) == [0]


def test_only_calls_with_the_secret_are_answered():
    server = grpc.server(ThreadPoolExecutor(2), interceptors=[SecretInterceptor("right")])
    add_ShardServicer_to_server(ShardService(2, pb.JoinReply(store_port=7)), server)
    port = server.add_insecure_port(f"{HOST}:0")
    server.start()
    with grpc.insecure_channel(f"{HOST}:{port}") as channel:
        assert ShardStub(channel).Join(pb.JoinRequest(num_shards=2), metadata=credentials("right")).store_port == 7
        for method in pb.DESCRIPTOR.services_by_name["Shard"].methods:
            for secret in ("", "wrong", "righ", "right "):
                with pytest.raises(grpc.RpcError) as refusal:
                    call = channel.unary_unary(f"/phalanx.internal.Shard/{method.name}")
                    call(b"", metadata=credentials(secret), timeout=60)
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    server.stop(0).wait()
