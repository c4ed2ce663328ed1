"""test_text_generation.py runs these in the client's own environment, where Phalanx cannot be imported."""

import asyncio
import os
import re

import pytest
from text_generation import AsyncClient, Client, errors
from text_generation.types import FinishReason, Grammar, GrammarType

PROMPT = "The capital of France is"


class Awaited:
    """AsyncClient behind Client's interface, so that each case runs on both."""

    def __init__(self, url, timeout):
        self._client = AsyncClient(url, timeout=timeout)

    def generate(self, *arguments, **options):
        return asyncio.run(self._client.generate(*arguments, **options))

    def generate_stream(self, *arguments, **options):
        async def collect():
            return [event async for event in self._client.generate_stream(*arguments, **options)]

        return asyncio.run(collect())


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def client(request):
    return request.param(os.environ["SERVER_URL"], timeout=120)


def test_generate(client):
    reply = client.generate(PROMPT, max_new_tokens=4, decoder_input_details=True, top_n_tokens=2)
    details = reply.details
    assert reply.generated_text.startswith(" Paris")
    assert (details.finish_reason, details.generated_tokens, details.seed) == (FinishReason.Length, 4, None)
    assert "".join(token.text for token in details.prefill) == PROMPT and details.prefill[0].logprob is None
    assert "".join(token.text for token in details.tokens) == reply.generated_text
    assert [best.id for best, _ in details.top_tokens] == [token.id for token in details.tokens]
    assert client.generate(PROMPT, max_new_tokens=4, return_full_text=True).generated_text == (
        PROMPT + reply.generated_text
    )


def test_a_stream_repeats_the_answer_of_the_reported_seed(client):
    sampling = {"max_new_tokens": 8, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.1}
    whole = client.generate("Once upon a time", **sampling)
    events = list(client.generate_stream("Once upon a time", **sampling, seed=whole.details.seed))
    assert [event.token for event in events] == whole.details.tokens
    assert (events[-1].generated_text, events[-1].details.seed) == (whole.generated_text, whole.details.seed)
    assert all(event.details is None for event in events[:-1])


def test_stop_text_is_kept(client):
    reply = client.generate("One, two, three,", stop_sequences=["five"])
    assert (reply.generated_text, reply.details.finish_reason) == (" four, five", FinishReason.StopSequence)


def test_truncate_keeps_the_end(client):
    reply = client.generate(PROMPT, max_new_tokens=1, truncate=2, decoder_input_details=True)
    assert [token.text for token in reply.details.prefill] == [" France", " is"]


def test_best_of_puts_the_likeliest_first(client):
    def mean_logprob(sequence):
        return sum(token.logprob for token in sequence.tokens) / len(sequence.tokens)

    details = client.generate("Once upon a time", max_new_tokens=6, best_of=2, do_sample=True).details
    (other,) = details.best_of_sequences
    assert mean_logprob(details) >= mean_logprob(other) and details.seed != other.seed


def test_a_grammar_ends_with_a_special_token(client):
    reply = client.generate(PROMPT, grammar=Grammar(type=GrammarType.Regex, value="[0-9]{3}"))
    assert re.fullmatch("[0-9]{3}", reply.generated_text)
    assert reply.details.finish_reason == FinishReason.EndOfSequenceToken and reply.details.tokens[-1].special


def test_refusals_are_validation_errors(client):
    with pytest.raises(errors.ValidationError, match="max_new_tokens"):
        client.generate(PROMPT, max_new_tokens=10**6)
    with pytest.raises(errors.ValidationError, match="max_new_tokens"):
        list(client.generate_stream(PROMPT, max_new_tokens=10**6))
    with pytest.raises(errors.ValidationError, match="best_of"):
        client.generate(PROMPT, best_of=3, do_sample=True)
