"""One greedy request gets the same text through every protocol. Each way in returns only the generated text."""

import json

import httpx
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.clients import test_jetstream, test_triton
from tests.support.checkpoints import SMOLLM2

PROMPT, NEW_TOKENS = "The capital of France is", 12


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, timeout=60).raise_for_status()


def tgi(server):
    return post(server, "/generate", inputs=PROMPT, parameters={"max_new_tokens": NEW_TOKENS}).json()["generated_text"]


def openai(server):
    reply = post(server, "/v1/completions", model=SMOLLM2, prompt=PROMPT, max_tokens=NEW_TOKENS, temperature=0)
    return reply.json()["choices"][0]["text"]


def djl(server):
    reply = post(server, "/predictions/model", inputs=PROMPT, parameters={"max_new_tokens": NEW_TOKENS})
    return reply.json()["generated_text"]


def jetstream_grpc(server):
    samples = test_jetstream.decode(server, text_content={"text": PROMPT}, max_tokens=NEW_TOKENS)
    return "".join(sample.text for sample in samples)


def jetstream_http(server):
    body = {"text_content": {"text": PROMPT}, "max_tokens": NEW_TOKENS}
    with httpx.stream("POST", f"{server.url}/v1/generate", json=body, timeout=60) as reply:
        samples = [json.loads(chunk)["streamContent"]["samples"][0] for chunk in reply.iter_raw()]
    return "".join(sample.get("text", "") for sample in samples)


def kserve(module, server):
    with test_triton.connect(module, server) as client:
        inputs = test_triton.inputs(module, PROMPT, NEW_TOKENS, exclude_input_in_output=True)
        return test_triton.text_of(client.infer(SMOLLM2, inputs))


def kserve_grpc(server):
    return kserve(tritonclient.grpc, server)


def kserve_http(server):
    return kserve(tritonclient.http, server)


WAYS_IN = [
    tgi,
    openai,
    djl,
    jetstream_grpc,
    jetstream_http,
    kserve_grpc,
    kserve_http,
]


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_the_same_greedy_text_as_through_phalanxs_own_grpc(server, way_in):
    expected = server.client.generate(PROMPT, max_new_tokens=NEW_TOKENS).text
    assert "Paris" in expected
    assert way_in(server) == expected
