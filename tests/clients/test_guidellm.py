import json

import pytest

REQUESTS, OUTPUT_TOKENS = 8, 16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_run_completes_without_errors(server, smollm2, run, tmp_path, route):
    report = tmp_path / "report.json"
    run(
        *("guidellm", "run", "--disable-console-interactive"),
        *("--backend", f"kind=openai_http,target={server.url},request_format={route}"),
        *("--tokenizer", f"kind=huggingface_auto,model={smollm2}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--output", f"kind=json,path={report}"),
    )
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and not requests["incomplete"]
    assert [request["output_tokens"] for request in requests["successful"]] == [OUTPUT_TOKENS] * REQUESTS
