import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest

from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.marks import breadth
from tests.support.servers import Server, answer_of, wait_until

SAMPLED = {
    "max_new_tokens": 48,
    "ignore_eos": True,
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "watermark": True,
}


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: server.client.generate(request[0], seed=request[1], **SAMPLED), requests))


@pytest.mark.parametrize(("model", "num_shards"), [breadth("smollm2", 1), ("tiny_llama", 3)])
def test_alone_in_a_crowd_rechunked_cached_and_preempted(request, model, num_shards):
    rng = random.Random(0)
    requests = [(rng.choices(range(3, TOKENIZER_SIZE), k=rng.randint(40, 90)), seed) for seed in range(17)]
    arguments = ["--model-id", request.getfixturevalue(model), "--num-shard", num_shards]
    with Server(*arguments) as server:
        [alone] = together(server, requests[-1:])
        crowd = together(server, requests)
        assert answer_of(crowd[-1]) == answer_of(alone)
        assert (alone.summary.usage.cached_input_tokens, crowd[-1].summary.usage.cached_input_tokens > 0) == (0, True)
    cramped = ["--max-batch-prefill-tokens", 23, "--max-batch-total-tokens", 512, "--shard-threads", 3]
    with Server(*arguments, *cramped) as server:
        assert list(map(answer_of, together(server, requests))) == list(map(answer_of, crowd))
        assert server.metric("phalanx_preemptions_total") > 0


def test_the_reported_seed_gives_the_answer_again(tiny_server):
    first, second = (tiny_server.client.generate("hi", **SAMPLED) for _ in range(2))
    assert answer_of(first) != answer_of(second)
    assert answer_of(tiny_server.client.generate("hi", seed=first.summary.seed, **SAMPLED)) == answer_of(first)
    assert not tiny_server.client.generate("hi", max_new_tokens=1).summary.HasField("seed")


def test_best_of_returns_the_likeliest_answer_with_its_own_seed(tiny_server):
    gains = []
    for seed in range(8):
        plain, best = (tiny_server.client.generate("hi", seed=seed, best_of=count, **SAMPLED) for count in (1, 2))
        gains.append(sum(token.logprob for token in best.tokens) - sum(token.logprob for token in plain.tokens))
        assert answer_of(tiny_server.client.generate("hi", seed=best.summary.seed, **SAMPLED)) == answer_of(best)
    assert min(gains) == 0 < max(gains)


def test_padding_ids_are_never_sampled_and_bias_takes_effect(tiny_server):
    reply = tiny_server.client.generate("hi", temperature=100, max_new_tokens=500, ignore_eos=True, seed=0)
    assert TOKENIZER_SIZE - 10 < max(token.id for token in reply.tokens) < TOKENIZER_SIZE
    biased = tiny_server.client.generate("hi", logit_bias={77: 100}, max_new_tokens=3)
    assert [token.id for token in biased.tokens] == [77] * 3


@pytest.mark.parametrize(("model", "num_shards"), [breadth("smollm2", 1), ("tiny_llama", 2)])
def test_speculation_changes_nothing(request, model, num_shards):
    prompt = "one two three four five six seven. " * 3 + "one two"
    narrow = {"logit_bias": dict.fromkeys((40, 41), 30)}  # so that even a random model repeats itself
    variants = [{}, {"stop": "five s"}, {"top_logprobs": 2, "prompt_logprobs": True}, {"regex": "(ab ){30}"}]
    variants += [narrow | {"temperature": 1.0}, narrow | SAMPLED, narrow | {"presence_penalty": 0.5}]

    def answers(*arguments):
        with Server("--model-id", request.getfixturevalue(model), "--num-shard", num_shards, *arguments) as server:
            with ThreadPoolExecutor(len(variants)) as pool:
                options = [{"max_new_tokens": 70, "seed": 1} | variant for variant in variants]
                replies = list(pool.map(lambda each: server.client.generate(prompt, **each), options))
            counts = [server.metric(f"phalanx_{name}") for name in ("accepted_draft_tokens_sum", "draft_tokens_total")]
        return [(reply.text, list(reply.tokens)) for reply in replies], counts

    speculated, (accepted, drafted) = answers("--speculate", 5, "--max-batch-total-tokens", 320)
    assert 20 < accepted < drafted
    assert answers() == (speculated, [0, 0])


@pytest.mark.parametrize(
    "narrower",
    [
        ("--quantize", "int8"),
        breadth(("--quantize", "int4")),
        breadth(("--quantize", "fp8")),
        breadth(("--kv-cache-dtype", "float16")),
        breadth(("--kv-cache-dtype", "int8")),
        breadth(("--dtype", "bfloat16")),
    ],
    ids=" ".join,
)
def test_narrower_numbers_keep_the_promise(tiny_llama, narrower):
    rng = random.Random(0)
    requests = [(rng.choices(range(3, TOKENIZER_SIZE), k=rng.randint(40, 90)), seed) for seed in range(9)]
    cramped = ["--max-batch-prefill-tokens", 23, "--max-batch-total-tokens", 320, "--speculate", 3]
    with Server("--model-id", tiny_llama, *narrower, *cramped) as server:
        alone = [answer_of(together(server, [request])[0]) for request in requests]
        assert list(map(answer_of, together(server, requests))) == alone
        assert server.metric("phalanx_preemptions_total") > 0


def test_running_ahead_gives_the_serial_tokens_under_stops_and_cancellations(tiny_llama):
    rng = random.Random(0)
    narrow = {"logit_bias": dict.fromkeys((40, 41, 42), 30), "temperature": 1.0}  # repetitive, so drafts are made
    kinds = [SAMPLED, narrow, narrow | {"stop": "FGH"}, narrow | {"stop_token_ids": [42]}, {"regex": "(ab|c){9}"}]
    kinds += [{"max_new_tokens": 0, "prompt_logprobs": True}, {"top_logprobs": 2}]
    requests = [
        (
            rng.choices(range(3, TOKENIZER_SIZE), k=rng.randint(1, 90)),
            rng.choice(kinds) | {"seed": seed, "max_new_tokens": rng.randint(0, 80)},
            rng.choice([1000, 1000, rng.randint(1, 20)]),  # the caller leaves after so many tokens
        )
        for seed in range(80)
    ]

    def answers(mode):
        def read(prompt, options, patience):
            with closing(server.client.generate_stream(prompt, **options)) as stream:
                return list(islice((token for reply in stream for token in reply.tokens), patience))

        cramped = ["--max-batch-prefill-tokens", 40, "--max-batch-total-tokens", 320, "--speculate", 4]
        with Server("--model-id", tiny_llama, "--num-shard", 2, "--run-ahead", mode, *cramped) as server:
            with ThreadPoolExecutor(12) as pool:
                tokens = list(pool.map(lambda request: read(*request), requests))
            wait_until(lambda: server.metric("phalanx_cache_blocks", state="held") == 0)
            assert server.metric("phalanx_preemptions_total") and server.metric("phalanx_accepted_draft_tokens_sum")
        return tokens

    assert answers("on") == answers("off")
