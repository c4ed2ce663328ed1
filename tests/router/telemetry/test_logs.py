import asyncio
from types import SimpleNamespace

import grpc
import pytest

from phalanx import PhalanxError
from phalanx_router.telemetry import refusals
from phalanx_router.telemetry.redaction import redact_field, redact_problem
from tests.support.fake_shard import eventually, fake_router, start, total
from tests.support.tensor_models import write_scale
from tests.support.tensor_router import tensor_router

SECRET = "xyzzy"
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
TOOL = {"type": "function", "function": {"name": SECRET}}
# The path, the body, and the field and the start of the reason that are logged.
REFUSALS = [
    ("/v1/completions", {"prompt": SECRET, "top_p": 2}, "top_p", "must be "),
    ("/v1/completions", {"prompt": SECRET, "max_tokens": 5000}, "max_tokens", "5 input and 5000 new tokens are over"),
    ("/v1/completions", {"prompt": SECRET, "max_tokens": SECRET}, "max_tokens", "is invalid: Input should be a valid"),
    ("/v1/completions", {"prompt": SECRET, SECRET: 1}, "*", "is not supported"),
    ("/v1/completions", {"prompt": "hi", "logit_bias": {SECRET: SECRET}}, "logit_bias", "is invalid"),
    ("/v1/completions", {"prompt": "hi", "guided_regex": f"({SECRET}"}, "guided_regex", ""),
    ("/v1/completions", {"prompt": "hi", "guided_json": {"$ref": f"#/{SECRET}"}}, "guided_json", ""),
    ("/v1/completions", {"prompt": "hi", "model": SECRET}, None, "no such model; this server has fake"),
    ("/v1/chat/completions", {**CHAT, "tools": [TOOL, TOOL]}, "tools", "has two functions with one name: ..."),
    ("/v1/chat/completions", {"messages": [{"role": SECRET, "content": 5}]}, "messages.0.", "is invalid"),
    ("/v1/responses", {"input": "hi", "previous_response_id": SECRET}, "previous_response_id", "needs '...', which"),
    ("/v1/responses", {"input": [{"type": SECRET}]}, "input", "is invalid"),
    ("/v1/messages", {"model": "fake", "max_tokens": 1, "messages": [{"role": SECRET}]}, "messages.0.", "is invalid"),
    ("/generate", {"inputs": "hi", "parameters": {"adapter_id": SECRET}}, "adapter", "names no adapter"),
]


async def test_a_refusal_gives_its_field_and_reason_and_none_of_the_callers_text(router, lines, spans, caplog):
    quoted = 0
    for number, (path, body, field, reason) in enumerate(REFUSALS, 1):
        reply = await router.http.post(path, json=body)
        assert 400 <= reply.status_code < 500
        quoted += SECRET in reply.text
        line = lines("request ended")[number - 1]
        assert line["reason"].startswith(reason), line
        assert line["reason"].strip("."), line
        assert line["field"].startswith(field) if field else "field" not in line, line
    assert quoted > 4  # the caller is still told
    assert not lines("call refused")
    assert not [record for record in caplog.records if SECRET in str(vars(record))]
    assert not [span for span in spans.all() if SECRET in span.to_json()]


def test_common_words_and_numbers_of_a_caller_are_left_out_too():
    said = "my name is on the card, and the number is 4111 1111"
    assert redact_problem(f"has two functions with one name: {said}") == "has two functions with one name: ..."
    assert redact_problem(said) == "..."
    assert redact_field(f"messages.3.content.{said}.41111111") == "messages.3.content.*.*"
    assert redact_field("my.tensor_7", known_names=["my.tensor_7"]) == "my.tensor_7"


async def test_a_tensors_name_is_logged_only_if_the_model_has_it(tmp_path, lines):
    write_scale(tmp_path / "m/1", 1)
    async with tensor_router(tmp_path) as router:
        for name in ("x", SECRET):
            await router.http.post("/v1/models/m:predict", json={"inputs": {name: [[SECRET]]}})
    known, unknown = lines("request ended")
    assert (known["model"], known["field"], unknown["field"]) == ("m", "x", "inputs")
    assert SECRET not in str([known, unknown])


async def test_a_refusal_for_overload_names_the_limit(tokenizer_directory, lines):
    async with fake_router(tokenizer_directory, max_concurrent_requests=1) as router:
        router.shard.gate.clear()
        running = start(router, [5], 1)
        await eventually(lambda: router.scheduler.running)
        with pytest.raises(PhalanxError):
            await start(router, [5], 1)
        router.shard.gate.set()
        await running
    assert "at its limit of 1 " in lines("request ended")[0]["reason"]
    assert not lines("call refused")


async def test_calls_that_run_no_model_have_their_refusals_logged(router, lines):
    await router.http.get(f"/v1/responses/{SECRET}")
    await router.http.post("/v1/messages/count_tokens", json={"model": SECRET, **CHAT})
    with pytest.raises(PhalanxError):
        await router.client.tokenize("hi", model=SECRET)
    stored, counted, tokenized = lines("call refused")
    assert (stored["route"], stored["field"]) == ("/v1/responses/{response_id}", "response_id")
    assert (counted["route"], counted["outcome"]) == ("/v1/messages/count_tokens", "unknown_model")
    assert tokenized["route"] == "phalanx.v1.TokenizeRequest"
    assert SECRET not in str([stored, counted, tokenized])


async def test_a_requests_line_has_its_model_adapter_and_time_to_first_token(tokenizer_directory, lines):
    async with fake_router(tokenizer_directory, adapters=["poet"]) as router:
        before = total("phalanx_time_to_first_token_seconds_sum")
        await router.http.post("/v1/completions", json={"prompt": [5], "model": "poet"})
        measured = total("phalanx_time_to_first_token_seconds_sum") - before
        await router.http.post("/v1/completions", json={"prompt": [5]})
    adapted, plain = lines("request ended")
    assert (adapted["model"], adapted["adapter"], adapted["finish_reason"]) == ("fake", "poet", "length")
    assert adapted["queue_seconds"] <= adapted["ttft_seconds"] == pytest.approx(measured, abs=1e-4)
    assert not {"adapter", "caller_request_id", "reason"} & plain.keys()


async def test_a_callers_id_is_kept_as_text(router, lines, spans):
    given = {b"abc-123": "abc-123", b'a b="%s"\t\xc3\xa9\x85': 'a b="%s"%09%C3%A9%85', b"x" * 5000: "x" * 256}
    for sent, kept in given.items():
        for stream in (False, True):
            body = {"prompt": [5], "stream": stream}
            reply = await router.http.post("/v1/completions", json=body, headers={b"x-request-id": sent})
            assert reply.headers.get_list("x-request-id") == [kept]
            assert lines("request ended")[-1]["caller_request_id"] == kept
            assert f"cmpl-{lines('request ended')[-1]['request_id']}" in reply.text
    await start(router, [5], 1, metadata={"x-request-id": "over-grpc"})
    assert (await spans.requests(7))[-1].attributes["phalanx.caller_request_id"] == "over-grpc"
    assert (await router.http.get("/nowhere", headers={"x-request-id": "lost"})).headers["x-request-id"] == "lost"
    assert lines("unknown route")[0]["caller_request_id"] == "lost"


async def test_unknown_routes_are_logged_at_a_bounded_rate(router, lines, monkeypatch):
    now = refusals.time.monotonic()
    monkeypatch.setattr(refusals, "time", SimpleNamespace(monotonic=lambda: now))
    await router.http.get(f"/v1/v1/models%0A%1B?key={SECRET}")
    await router.http.put("/generate")
    with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
        await router.channel.unary_unary("/no.Such/Method")(b"")
    await asyncio.gather(*(router.http.get(f"/{number}") for number in range(50)))
    logged = lines("unknown route")
    assert [(line["route"], line.get("status")) for line in logged[:3]] == [
        ("GET /v1/v1/models%0A%1B", 404),
        ("PUT /generate", 405),
        ("/no.Such/Method", None),
    ]
    assert len(logged) == refusals.BURST_LINES
    now += refusals.SECONDS_PER_LINE * 1.5
    await router.http.get("/later")
    assert lines("unknown route")[-1]["suppressed"] == 53 - refusals.BURST_LINES


async def test_a_wrong_key_is_logged_without_the_key(tokenizer_directory, lines):
    async with fake_router(tokenizer_directory, api_key=["right"]) as router:
        await router.http.post("/generate", headers={"authorization": f"Bearer {SECRET}"})
    (line,) = lines("refused for want of an API key")
    assert line["route"] == "POST /generate"
    assert SECRET not in str(line)
