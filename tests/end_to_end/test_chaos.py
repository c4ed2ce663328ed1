"""The short form of `make chaos`."""

import asyncio

import pytest

from tests.support import checkpoints, soak
from tests.support.chaos import Chaos
from tests.support.collector import Collector
from tests.support.floods import FLOODS
from tests.support.hard_conditions import CONTEXT_TOKENS, HardConditions, hard_pressed_server
from tests.support.servers import Server, wait_until


def test_load_leaves_nothing_behind_and_faults_change_no_answer(tiny_llama, tmp_path):
    with Collector() as collector:
        flags = ["--model-id", tiny_llama, "--num-shard", 2, "--speculate", 2]
        with Server(*flags, *soak.flags(tmp_path)) as server:
            outcomes, _ = soak.soak(server, 400, seed=0)
            assert outcomes.keys() == {"ok", "invalid", "overloaded", "left"}
        with Server(*flags, "--otlp-endpoint", f"127.0.0.1:{collector.grpc_port}") as server:
            asyncio.run(Chaos(server, seed=0, new_tokens=120).run(num_faults=3))
            assert server.metric("phalanx_replays_total") > 0
            assert server.records("killed by signal 9") and server.records("stacks of shard 0:\n.*hread")
            [replay, *_] = wait_until(lambda: [span for span in collector.spans if span.name == "replay"])
            assert "shard" in replay.attributes["phalanx.replay.cause"]
            wait_until(lambda: any(span.id == replay.parent and not span.parent for span in collector.spans))


@pytest.mark.models
def test_probes_and_streams_outlast_floods_and_the_memory_limit_is_real(tmp_path):
    model = checkpoints.write_llama(tmp_path, max_position_embeddings=CONTEXT_TOKENS)
    with hard_pressed_server(model, scale=0.1) as server:
        conditions = HardConditions(server, scale=0.1)
        for flood in FLOODS:
            assert conditions.run(flood).outcomes
        for cause in ("HTTP connections", "gRPC connections", "--max-receiving-bytes"):
            assert server.records(cause)
        conditions.limit_megabytes = 1
        with pytest.raises(MemoryError):
            conditions.run("busy_neighbour")
        assert server.wait() == -9
