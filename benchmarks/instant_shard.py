"""A group of shards, in one process, that answer every step at once with the same token.

python -m benchmarks.instant_shard MODEL_DIRECTORY SOCKET...
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from phalanx.internal import shard_pb2 as pb
from phalanx.internal import shard_pb2_grpc
from phalanx.internal.protocol import CHANNEL_OPTIONS, PROTOCOL_VERSION, TOKENS_PER_BLOCK

TOKEN_ID = 2000


class InstantShard(shard_pb2_grpc.ShardServicer):
    def __init__(self, model_path: str, rank: int, addresses: list[str]) -> None:
        self._model_path, self._rank, self._addresses = model_path, rank, addresses

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.ShardInfo:
        return pb.ShardInfo(
            protocol_version=PROTOCOL_VERSION,
            rank=self._rank,
            peer_addresses=self._addresses,
            num_blocks=1 << 24,
            tokens_per_block=TOKENS_PER_BLOCK,
            context_tokens=1 << 20,
            vocab_size=1 << 20,
            model_path=self._model_path,
            model_id="instant",
            device="cuda",
        )

    def Run(self, commands: Iterator[pb.Command], context: grpc.ServicerContext) -> Iterator[pb.StepResult]:
        missing: dict[int, int] = {}  # prompt tokens that are still to be computed
        for command in commands:
            step, ready = command.step, command.step.admissions
            missing |= {each.id: len(each.token_ids) - each.computed_tokens for each in step.admitted}
            if missing:
                counts = zip(step.admissions, step.token_counts, strict=True)
                missing |= {
                    admission: missing[admission] - count for admission, count in counts if admission in missing
                }
                missing = {key: count for key, count in missing.items() if count and key not in step.released}
                ready = [admission for admission in ready if admission not in missing]
            count = len(ready)
            yield pb.StepResult(
                step_id=step.id, finite=True, admissions=ready, token_ids=[TOKEN_ID] * count, logprobs=[-1] * count
            )


if __name__ == "__main__":
    addresses = [f"unix:{path}" for path in sys.argv[2:]]
    servers = [grpc.server(ThreadPoolExecutor(2), options=CHANNEL_OPTIONS) for _ in addresses]
    for rank, server in enumerate(servers):
        shard_pb2_grpc.add_ShardServicer_to_server(InstantShard(sys.argv[1], rank, addresses), server)
        server.add_insecure_port(addresses[rank])
        server.start()
    servers[0].wait_for_termination()
