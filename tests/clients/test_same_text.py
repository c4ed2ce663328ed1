"""One greedy request gets the same text through every protocol. Each way in returns only the generated text."""

import httpx
import pytest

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


WAYS_IN = [
    tgi,
    openai,
    djl,
]


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_the_same_greedy_text_as_through_phalanxs_own_grpc(server, way_in):
    expected = server.client.generate(PROMPT, max_new_tokens=NEW_TOKENS).text
    assert "Paris" in expected
    assert way_in(server) == expected
