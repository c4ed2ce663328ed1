"""No request that schemathesis derives from the OpenAPI spec, valid or not, gets a 5xx."""

import json
from collections import Counter
from urllib.parse import urlsplit

from tests.support.servers import Server
from tests.support.tensor_models import write_onnx

GENERATING = ["/", "/generate", "/generate_stream", "/v1/completions", "/v1/chat/completions", "/predictions/tiny"]
GENERATING += ["/v1/generate", "/v2/models/tiny/generate", "/v2/models/tiny/generate_stream"]
# A random model name would end most requests at a 404, before their other fields are looked at.
CONFIG = """
[parameters]
"body.model" = "tiny"
"path.name" = "tiny"
"""


def fuzz(server, run, tmp_path, *selection):
    """Returns how many POSTs each path has answered."""
    report = tmp_path / "report.har"
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    run(
        *("schemathesis", "run", f"{server.url}/api-doc/openapi.json", "--checks", "not_a_server_error"),
        *("--phases", "examples,coverage,fuzzing", "--seed", 0, "--max-examples", 100),
        *("--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", 120),
        *("--report", "har", "--report-har-path", report, *selection),
    )
    assert server.is_healthy() and not server.errors
    # A stream that fails has sent its 200 already, and TGI's status for a failure is 424.
    assert server.metric("phalanx_requests_ended_total", outcome="ok") > 0
    assert server.metric("phalanx_requests_ended_total", outcome="failed") == 0

    entries = json.loads(report.read_text())["log"]["entries"]
    posts = [entry for entry in entries if entry["request"]["method"] == "POST"]
    answered = Counter(urlsplit(post["request"]["url"]).path for post in posts if post["response"]["status"] == 200)
    print(f"statuses: {dict(Counter(entry['response']['status'] for entry in entries))}; answered: {dict(answered)}")
    return answered


def test_no_server_errors(tiny_llama, run, tmp_path):
    with Server("--model-id", tiny_llama, "--served-model-name", "tiny", "--max-total-tokens", 128) as server:
        # That route hands its body to the handlers of others.
        answered = fuzz(server, run, tmp_path, "--exclude-path", "/invocations")
    assert all(answered[path] >= 10 for path in GENERATING), answered


def test_no_server_errors_with_a_tensor_model(run, tmp_path):
    mean = "mean (float[N, L] x) => (float[N, 1] y) <int64[1] axis = {1}> { y = ReduceMean(x, axis) }"
    write_onnx(tmp_path / "models/tiny/1", mean)
    with Server("--model-repository", tmp_path / "models") as server:
        answered = fuzz(server, run, tmp_path, "--include-path-regex", "^/v[12]/models")
    assert all(answered[f"/v1/models/tiny:{method}"] for method in ("predict", "classify", "regress")), answered
