import json
import re
import socket
from collections import Counter

import httpx
import pytest

from phalanx import Client, PhalanxError
from tests.support.collector import Collector
from tests.support.servers import Server

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = "xyzzy"
KEY = f"key-{SECRET}"


@pytest.mark.parametrize("how", ["grpc flag", "http environment"])
def test_one_connected_trace_from_the_router_and_both_shards(tiny_llama, how):
    with Collector() as collector:
        # Nothing is sent before the end, so this also shows that every process flushes when it stops.
        arguments, environment = ["--log-level", "debug", "--api-key", KEY], {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
        if how == "grpc flag":
            arguments += ["--otlp-endpoint", f"127.0.0.1:{collector.grpc_port}"]
        else:
            environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.http_port}"
            environment["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        with Server("--model-id", tiny_llama, "--num-shard", 2, *arguments, environment=environment) as server:
            metadata = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
            reply = server.client.generate(SECRET, max_new_tokens=40, ignore_eos=True, stop=SECRET, metadata=metadata)
            with pytest.raises(PhalanxError):
                server.client.generate(SECRET, top_p=2, metadata={"traceparent": "malformed"})
            assert server.metric("phalanx_requests_ended_total", outcome="invalid") == 1
            assert server.metric("phalanx_output_tokens_total") == 40
            assert server.metric("phalanx_time_to_first_token_seconds_count") == 1
            server.client.generate(SECRET, json_schema=json.dumps({"const": SECRET}))
            with pytest.raises(PhalanxError, match=SECRET):
                server.client.generate(SECRET, json_schema=json.dumps({"$ref": f"#/{SECRET}"}))
            with Client(server.address, api_key=SECRET) as stranger, pytest.raises(PhalanxError, match="UNAUTH"):
                stranger.generate(SECRET)
            with pytest.raises(PhalanxError, match="NOT_FOUND"):
                server.client.generate("hi", model=SECRET)
            assert httpx.get(f"{server.url}/nowhere?key={SECRET}", headers=server.headers).status_code == 404
            assert not re.search(f"{SECRET}|nowhere", server.metrics_text())
            server.popen.terminate()
            assert server.wait() == 0

    spans = {span.id: span for span in collector.spans if span.trace == TRACE}

    def path(span):
        return "request" if span.parent == CALLER else f"{path(spans[span.parent])}/{span.name.split()[0]}"

    assert Counter(map(path, spans.values())) == {
        **dict.fromkeys(["request", "request/validate", "request/queue"], 1),
        **{f"request/{phase}{rest}": 1 for phase in ("prefill", "decode") for rest in ("", "/batch")},
        **{f"request/{phase}/batch/forward": 2 for phase in ("prefill", "decode")},
        "request/decode/gap": 3,
    }
    forwards = {(s.service, s.attributes["phalanx.shard.rank"]) for s in spans.values() if s.name == "forward"}
    assert forwards == {("phalanx.shard", 0), ("phalanx.shard", 1)}
    assert all(span.links == [span.parent] for span in spans.values() if span.name == "batch")
    served, refused, *_ = (span for span in collector.spans if "phalanx.outcome" in span.attributes)
    assert served.attributes["gen_ai.usage.output_tokens"] == 40
    assert served.attributes["gen_ai.operation.name"] == "text_completion"
    assert (refused.parent, refused.attributes["error.type"]) == ("", "invalid")

    logged = server.records("request ended")[0]
    assert (logged["request_id"], logged["trace_id"]) == (reply.summary.request_id, TRACE)
    assert server.records("unknown route")[0]["route"] == "GET /nowhere"
    assert SECRET not in server.log
    assert SECRET.encode() not in collector.raw


def test_a_collector_that_never_answers_holds_nothing_up(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        with Server("--model-id", tiny_llama, "--otlp-endpoint", endpoint) as server:
            for _ in range(100):
                assert len(server.client.generate("hi", max_new_tokens=2, ignore_eos=True).tokens) == 2
            server.popen.terminate()
            assert server.wait() == 0
