"""No request that schemathesis derives from the OpenAPI spec, valid or not, gets a 5xx."""

import json
from collections import Counter
from urllib.parse import urlsplit

from tests.support.servers import Server

GENERATING = ["/", "/generate", "/generate_stream", "/v1/completions", "/v1/chat/completions", "/predictions/tiny"]
GENERATING += ["/v1/generate", "/v2/models/tiny/generate", "/v2/models/tiny/generate_stream"]
# A random model name would end most requests at a 404, before their other fields are looked at.
CONFIG = """
[parameters]
"body.model" = "tiny"
"path.name" = "tiny"
"""


def test_no_server_errors(tiny_llama, run, tmp_path):
    report = tmp_path / "report.har"
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Server("--model-id", tiny_llama, "--served-model-name", "tiny", "--max-total-tokens", 128) as server:
        run(
            *("schemathesis", "run", f"{server.url}/api-doc/openapi.json", "--checks", "not_a_server_error"),
            *("--phases", "examples,coverage,fuzzing", "--seed", 0, "--max-examples", 100),
            *("--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", 120),
            *("--exclude-path", "/invocations"),  # it hands its body to the handlers of other routes
            *("--report", "har", "--report-har-path", report),
        )
        assert server.is_healthy() and not server.errors
        # A stream that fails has sent its 200 already, and TGI's status for a failure is 424.
        assert server.metric("phalanx_requests_ended_total", outcome="ok") > 0
        assert server.metric("phalanx_requests_ended_total", outcome="failed") == 0

    entries = json.loads(report.read_text())["log"]["entries"]
    posts = [entry for entry in entries if entry["request"]["method"] == "POST"]
    answered = Counter(urlsplit(post["request"]["url"]).path for post in posts if post["response"]["status"] == 200)
    print(f"statuses: {dict(Counter(entry['response']['status'] for entry in entries))}; answered: {dict(answered)}")
    assert all(answered[path] >= 10 for path in GENERATING), answered
