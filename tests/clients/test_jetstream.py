import subprocess
import sys

import grpc
import pytest
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

PROMPT = "The capital of France is"


def decode(server, **fields):
    """The first sample of each message, which is all that JetStream's own tools read."""
    with grpc.insecure_channel(server.address) as channel:
        responses = jetstream_pb2_grpc.OrchestratorStub(channel).Decode(jetstream_pb2.DecodeRequest(**fields))
        return [response.stream_content.samples[0] for response in responses]


def test_a_text_and_its_tokens_get_the_same_tokens(server):
    ids = [token.id for token in server.client.tokenize(PROMPT)]
    expected = [[token.id] for token in server.client.generate(PROMPT, max_new_tokens=5).tokens]
    from_text = decode(server, text_content={"text": PROMPT}, max_tokens=5)
    from_ids = decode(server, token_content={"token_ids": ids}, max_tokens=5, session_cache="", priority=0)
    assert [sample.token_ids for sample in from_text] == [sample.token_ids for sample in from_ids] == [*expected, []]
    assert from_text[0].text and not any(sample.text for sample in from_ids)


def test_health_and_a_refusal(server):
    with grpc.insecure_channel(server.address) as channel:
        assert jetstream_pb2_grpc.OrchestratorStub(channel).HealthCheck(jetstream_pb2.HealthCheckRequest()).is_live
    with pytest.raises(grpc.RpcError, match="`max_tokens` must be at most"):
        decode(server, text_content={"text": PROMPT}, max_tokens=1_000_000)


def test_phalanx_and_its_router_import_beside_other_servers_stubs():
    imports = "import jetstream.core.proto.jetstream_pb2, phalanx, phalanx_router.serving.listeners, tritonclient.grpc"
    subprocess.run([sys.executable, "-c", imports], check=True)
