import json
import re

import jsonschema
import pytest
from huggingface_hub import InferenceClient, errors

from tests.support.checkpoints import SMOLLM2

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_large": {"type": "boolean"}},
    "required": ["city", "is_large"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "visit", "description": "Visit a city.", "parameters": CITY}}]


@pytest.fixture
def client(server):
    with InferenceClient(server.url, provider="hf-inference", token="unused") as client:
        yield client


def test_health_and_info(client):
    assert client.health_check()
    info = client.get_endpoint_info()
    assert info["model_id"] == SMOLLM2 and 0 < info["max_input_tokens"] < info["max_total_tokens"]


def test_full_text_follows_the_pipeline_tag(client):
    answer = client.text_generation(PROMPT, max_new_tokens=4, return_full_text=False)
    assert answer.startswith(" Paris")
    assert client.get_endpoint_info()["model_pipeline_tag"] == "text-generation"
    assert client.text_generation(PROMPT, max_new_tokens=4) == PROMPT + answer


def test_details(client):
    reply = client.text_generation(
        PROMPT, max_new_tokens=4, details=True, decoder_input_details=True, top_n_tokens=2, return_full_text=False
    )
    details = reply.details
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 4, None)
    assert "".join(token.text for token in details.prefill) == PROMPT
    assert "".join(token.text for token in details.tokens) == reply.generated_text
    assert [best["id"] for best, _ in details.top_tokens] == [token.id for token in details.tokens]


def test_a_seeded_stream_adds_up_to_the_whole_reply(client):
    request = {"prompt": "Once upon a time", "max_new_tokens": 8, "do_sample": True, "seed": 5}
    whole = client.text_generation(**request, return_full_text=False)
    assert "".join(client.text_generation(**request, stream=True)) == whole
    *events, last = client.text_generation(**request, stream=True, details=True, return_full_text=False)
    assert [event.generated_text for event in events] == [None] * 7
    assert (last.generated_text, last.details.seed, last.details.generated_tokens) == (whole, 5, 8)


def test_stop_text_is_kept(client):
    reply = client.text_generation("One, two, three,", stop=["five"], details=True, return_full_text=False)
    assert (reply.generated_text, reply.details.finish_reason) == (" four, five", "stop_sequence")


def test_grammars(client):
    def generate(kind, value):
        grammar = {"type": kind, "value": value}
        return client.text_generation(PROMPT, grammar=grammar, max_new_tokens=40, return_full_text=False)

    jsonschema.validate(json.loads(generate("json", CITY)), CITY)
    assert re.fullmatch(r"[0-9]{3}-[a-z]{2}", generate("regex", r"[0-9]{3}-[a-z]{2}"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"max_new_tokens": 10**6}, {"grammar": {"type": "regex", "value": "("}}]
)
def test_refusals_are_validation_errors(client, fields, stream):
    with pytest.raises(errors.ValidationError, match=next(iter(fields))):
        list(client.text_generation(PROMPT, **fields, stream=stream))


@pytest.mark.parametrize("suffix", ["", "/v1"])
def test_chat_streamed_and_not(server, suffix):
    request = {"messages": QUESTION, "temperature": 0, "max_tokens": 40}
    with InferenceClient(base_url=server.url + suffix, token="unused") as client:
        whole = client.chat_completion(**request, logprobs=True, top_logprobs=2)
        *chunks, last = client.chat_completion(**request, stream=True, stream_options={"include_usage": True})
    (choice,) = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert last.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize(
    "response_format",
    [{"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}, {"type": "json", "value": CITY}],
    ids=["openai", "tgi"],
)
def test_response_format(client, response_format):
    reply = client.chat_completion(QUESTION, response_format=response_format, max_tokens=40, seed=0)
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY)


@pytest.mark.parametrize("tool_choice", ["required", {"function": {"name": "visit"}}], ids=["required", "named"])
def test_tools_streamed_and_not(client, tool_choice):
    request = {"tools": TOOLS, "tool_choice": tool_choice, "temperature": 0, "max_tokens": 60}
    message = client.chat_completion(QUESTION, **request).choices[0].message
    call = message.tool_calls[0]
    assert call.id and call.function.name == "visit"
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    deltas = [chunk.choices[0].delta for chunk in client.chat_completion(QUESTION, **request, stream=True)]
    pieces = [piece for delta in deltas for piece in delta.tool_calls or () if piece.index == 0]
    assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "It was lovely."}
    assert client.chat_completion([*QUESTION, message, result], temperature=0, max_tokens=8).choices[0].message.content


def test_a_refused_chat_says_why(client):
    with pytest.raises(errors.BadRequestError, match="top_p"):
        client.chat_completion(QUESTION, top_p=2)
