import asyncio
import math

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from phalanx import PhalanxError
from phalanx.v1 import generation_pb2 as pb
from phalanx.v1.generation_pb2_grpc import TextGenerationStub
from tests.support.checkpoints import BOS, EOS, TOKENIZER_SIZE, write_tokenizer
from tests.support.fake_shard import continuation, fake_router, last_admission

FLOATS = ["temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty"]
BAD_REQUESTS = [
    *(("hi", {name: value}, name) for name in FLOATS for value in (math.nan, math.inf, -3)),
    ("hi", {"top_p": 1.5}, "top_p"),
    ("hi", {"repetition_penalty": 1e-40}, "repetition_penalty"),
    ("hi", {"logit_bias": {TOKENIZER_SIZE: 1}}, "logit_bias"),
    ("hi", {"logit_bias": {1: math.nan}}, "logit_bias"),
    ("hi", {"stop_token_ids": [TOKENIZER_SIZE]}, "stop_token_ids"),
    ("hi", {"stop": [""]}, "stop"),
    ("hi", {"stop": ["x"] * 33}, "stop"),
    ("hi", {"stop": ["x" * 1025]}, "stop"),
    ("hi", {"truncate": 0}, "truncate"),
    ("hi", {"best_of": 1_000_000, "temperature": 1}, "best_of"),
    ("hi", {"best_of": 2}, "best_of"),
    ("hi", {"top_logprobs": 21}, "top_logprobs"),
    ("", {}, "text"),
    ("1" * 1_000_000, {}, "text"),
    ([{"role": "user", "content": ""}] * 10_001, {}, "messages"),
    ([], {}, "token_ids"),
    ([TOKENIZER_SIZE], {}, "token_ids"),
    ([5] * 1024, {}, "token_ids"),
    ([5] * 1000, {"max_new_tokens": 25}, "max_new_tokens"),
    ([{"role": "", "content": "hi"}], {}, "messages"),
]


async def streamed(client, prompt, **options):
    return [reply async for reply in client.generate_stream(prompt, **options)]


async def test_bad_requests_name_their_field_and_harm_nobody(router):
    healthy = asyncio.create_task(router.client.generate([5], max_new_tokens=500))
    for prompt, options, field in BAD_REQUESTS:
        for attempt in (router.client.generate(prompt, **options), streamed(router.client, prompt, **options)):
            with pytest.raises(PhalanxError, match=f"INVALID_ARGUMENT: `{field}` "):
                await attempt
    assert [token.id for token in (await healthy).tokens] == continuation([5], 500)
    assert sum(len(step.admitted) for step in router.shard.steps) == 1 + router.shard.probes


async def test_an_unknown_model_and_an_oversized_message(router):
    with pytest.raises(PhalanxError, match="NOT_FOUND"):
        await router.client.generate("hi", model="other")
    with pytest.raises(PhalanxError, match="RESOURCE_EXHAUSTED"):
        await router.client.generate("x" * 30_000_000)


async def test_the_whole_context_can_be_used(router):
    for options in ({"max_new_tokens": 24}, {}):
        summary = (await router.client.generate([5] * 1000, **options)).summary
        assert (summary.usage.output_tokens, summary.finish_reason) == (24, pb.FINISH_REASON_LENGTH)


async def test_truncation_keeps_the_end(router):
    reply = await router.client.generate([9] * 2000 + [5, 6], truncate=2, max_new_tokens=3)
    assert [token.id for token in reply.tokens] == continuation([5, 6], 3)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "the sky is 🤗", pb.FINISH_REASON_EOS_TOKEN),
        ({"ignore_eos": True, "stop": "🤗the"}, "the sky is ", pb.FINISH_REASON_STOP_SEQUENCE),
        ({"stop": ["Paris", "ky i"]}, "the s", pb.FINISH_REASON_STOP_SEQUENCE),
        ({"max_new_tokens": 0}, "", pb.FINISH_REASON_LENGTH),
    ],
)
async def test_streams_join_to_the_whole_answer(router, options, text, reason):
    router.shard.script = [*router.model.tokenizer.encode("the sky is 🤗"), EOS]
    whole, pieces = await router.client.generate("Paris", **options), await streamed(router.client, "Paris", **options)
    assert (whole.text, whole.summary.finish_reason) == (text, reason)
    assert "".join(piece.text for piece in pieces) == text
    assert [token for piece in pieces for token in piece.tokens] == list(whole.tokens)
    assert [piece.HasField("summary") for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert pieces[-1].summary.usage.output_tokens == len(whole.tokens)


async def test_a_stop_token_ends_the_answer_without_its_text(router):
    router.shard.script = [first, second] = [router.model.tokenizer.encode(letter)[0] for letter in "ab"]
    reply = await router.client.generate("x", stop_token_ids=[second], ignore_eos=True)
    assert (reply.text, [token.id for token in reply.tokens]) == ("a", [first, second])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"temperature": 0}),
        ({"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({"temperature": 1e-40}, {"temperature": 0}),
        ({"top_k": 2**63, "seed": 2**64 - 1}, {"top_k": 0, "seed": 2**64 - 1}),
        ({"temperature": 2, "seed": 0}, {"seed": 0}),
    ],
)
async def test_what_the_shards_are_told(router, options, expected):
    await router.client.generate("hi", max_new_tokens=1, **options)
    sampling = router.shard.steps[-1].admitted[0].sampling
    assert {name: getattr(sampling, name) for name in expected} == expected


async def test_timings_add_up(router):
    timings = (await router.client.generate("hi", max_new_tokens=5)).summary.timings
    phases = [timings.validation_seconds, timings.queue_seconds, timings.prefill_seconds, timings.decode_seconds]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(timings.total_seconds)


async def test_tokenize_and_info(router):
    tokens = await router.client.tokenize([{"role": "user", "content": "the sky"}])
    assert "".join(token.text for token in tokens) == "<s><|start|>user\nthe sky</s><|start|>assistant\n"
    assert (tokens[0].id, tokens[0].special, tokens[0].HasField("logprob")) == (BOS, True, False)
    with pytest.raises(PhalanxError, match="more than 131072 tokens"):
        await router.client.tokenize("1" * 1_000_000)
    info = await router.client.info()
    assert (info.num_shards, info.vocab_size, info.max_input_tokens) == (2, TOKENIZER_SIZE, 1023)


async def test_gzip_reflection_and_health(router):
    request = pb.GenerateRequest(text="hi", max_new_tokens=2)
    assert (
        len((await TextGenerationStub(router.channel).Generate(request, compression=grpc.Compression.Gzip)).tokens) == 2
    )

    question = reflection_pb2.ServerReflectionRequest(list_services="")
    [answer] = [
        each async for each in reflection_pb2_grpc.ServerReflectionStub(router.channel).ServerReflectionInfo([question])
    ]
    assert {"phalanx.v1.TextGeneration", "grpc.health.v1.Health"} < {
        s.name for s in answer.list_services_response.service
    }

    watch = health_pb2_grpc.HealthStub(router.channel).Watch(
        health_pb2.HealthCheckRequest(service="phalanx.v1.TextGeneration")
    )
    assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
    await router.registry.drain()
    assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
    watch.cancel()


async def test_prompt_logprobs_may_pass_grpcs_default_message_size(router, monkeypatch):
    monkeypatch.setattr(router.model.tokenizer, "token_text", lambda _: "x" * 5000)
    reply = await router.client.generate([5] * 1023, prompt_logprobs=True)
    assert len(reply.summary.prompt_tokens) == 1023 and reply.ByteSize() > 4 << 20


async def test_a_reader_that_comes_back_after_stalling_gets_a_status(router, monkeypatch):
    monkeypatch.setattr("phalanx_router.engine.request.KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr("phalanx_router.engine.request.STALL_SECONDS", 0.1)
    monkeypatch.setattr(router.model.tokenizer, "token_text", lambda _: "x" * 100_000)
    stream = router.client.generate_stream([5], max_new_tokens=1000)
    await anext(stream)
    await router.registry.drain()
    with pytest.raises(PhalanxError, match=r"CANCELLED: .* stopped reading"):
        async for reply in stream:
            assert not reply.HasField("summary")


async def test_tokenize_can_leave_out_the_start_token(tmp_path):
    async with fake_router(write_tokenizer(tmp_path, "sentencepiece")) as router:
        usual, bare = [await router.client.tokenize("the", add_special_tokens=each) for each in (None, False)]
    assert usual[0].id == BOS and usual[1:] == bare


async def test_min_new_tokens_reaches_the_shards(router):
    await router.client.generate("hi", min_new_tokens=3, max_new_tokens=4)
    assert last_admission(router).sampling.min_tokens == 3
