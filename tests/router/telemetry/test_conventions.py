"""The request's span, against OpenTelemetry's conventions for generative AI."""

import json

import pytest

from tests.support.fake_shard import fake_router
from tests.support.scripted import speak, write_byte_tokenizer

MESSAGES = [{"role": "user", "content": "hi"}]
BODIES = {
    "/v1/completions": ("text_completion", {"prompt": "hi", "max_tokens": 50}),
    "/v1/chat/completions": ("chat", {"messages": MESSAGES}),
    "/v1/responses": ("chat", {"input": "hi"}),
    "/v1/messages": ("chat", {"messages": MESSAGES, "max_tokens": 50}),
}


def first_id(reply):
    if "event-stream" not in reply.headers["content-type"]:
        return reply.json()["id"]
    event = json.loads(next(line[6:] for line in reply.text.splitlines() if line.startswith("data: ")))
    return (event.get("response") or event.get("message") or event)["id"]


async def test_every_api_gives_its_name_its_replys_id_and_a_conventional_finish_reason(router, spans):
    router.say("hello")
    cases = [(path, stream) for path in BODIES for stream in (False, True)]
    for number, (path, stream) in enumerate(cases, 1):
        operation, body = BODIES[path]
        reply = await router.http.post(path, json={"model": "fake", "stream": stream, **body})
        span = (await spans.requests(number))[-1]
        assert span.name == f"{operation} fake"
        assert span.status.is_unset
        expected = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "phalanx",
            "gen_ai.request.model": "fake",
            "gen_ai.response.model": "fake",
            "gen_ai.request.stream": stream,
            "gen_ai.response.id": first_id(reply),
            "gen_ai.response.finish_reasons": ("stop",),
            "gen_ai.usage.output_tokens": len(router.shard.script),
            "phalanx.finish_reasons": ("eos_token",),
            "phalanx.request_id": reply.headers["x-request-id"],
        }
        assert {name: span.attributes.get(name) for name in expected} == expected


@pytest.mark.parametrize(("fields", "reasons"), [({"max_tokens": 1}, ("length",) * 2), ({"stop": "l"}, ("stop",) * 2)])
async def test_each_choice_has_a_finish_reason(router, spans, fields, reasons):
    router.say("hello there")
    await router.http.post("/v1/completions", json={"prompt": "hi", "n": 2, **fields})
    assert (await spans.requests(1))[0].attributes["gen_ai.response.finish_reasons"] == reasons


async def test_a_tool_call_and_its_reasoning(tmp_path, spans):
    async with fake_router(write_byte_tokenizer(tmp_path)) as router:
        speak(router, lambda prompt: '<think>Hm.</think><tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')
        body = {"input": "hi", "tools": [{"type": "function", "name": "f"}], "reasoning": {"effort": "low"}}
        usage = (await router.http.post("/v1/responses", json=body)).json()["usage"]
    attributes = (await spans.requests(1))[0].attributes
    assert attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert attributes["gen_ai.request.reasoning.level"] == "low"
    assert attributes["gen_ai.usage.reasoning.output_tokens"] == usage["output_tokens_details"]["reasoning_tokens"]


async def test_a_failed_choice_has_the_reason_error(router, spans):
    router.shard.poison = 5
    await router.http.post("/v1/completions", json={"prompt": [5]})
    (span,) = await spans.requests(1)
    assert (span.attributes["gen_ai.response.finish_reasons"], span.attributes["error.type"]) == (("error",), "failed")
    assert "not finite" in span.status.description


async def test_a_response_names_the_one_before_it_and_its_output_type(router, spans):
    router.say("{}")
    first = (await router.http.post("/v1/responses", json={"input": "hi"})).json()["id"]
    body = {"input": "hi", "previous_response_id": first, "text": {"format": {"type": "json_object"}}}
    await router.http.post("/v1/responses", json=body)
    attributes = (await spans.requests(2))[1].attributes
    assert (attributes["gen_ai.request.previous_response.id"], attributes["gen_ai.output.type"]) == (first, "json")


async def test_a_refusal_is_named_by_a_model_that_the_server_has(tokenizer_directory, spans):
    async with fake_router(tokenizer_directory, adapters=["poet"]) as router:
        for parameters in ({"adapter_id": "poet", "max_new_tokens": 5000}, {"adapter_id": "xyzzy"}):
            await router.http.post("/generate", json={"inputs": "hi", "parameters": parameters})
    known, unknown = await spans.requests(2)
    assert (known.name, unknown.name) == ("text_completion poet", "text_completion fake")
    assert "max_new_tokens" in known.status.description
    assert "xyzzy" not in unknown.to_json()
