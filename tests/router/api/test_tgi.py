import pytest

from phalanx_router.api.tgi.routes import error_response
from phalanx_router.errors import DroppedError, UnknownVersionError
from tests.support.checkpoints import EOS, write_tokenizer
from tests.support.fake_shard import fake_router, scrape
from tests.support.http import events_of


def body(inputs="Q:", **parameters):
    return {"inputs": inputs, "parameters": parameters}


async def test_a_result_with_details_and_headers(router):
    router.say("the sky 🤗")
    response = await router.http.post("/generate", json=body(decoder_input_details=True, unknown_key=1))
    details = response.json()["details"]
    assert response.json()["generated_text"] == "the sky 🤗"
    assert (details["finish_reason"], details["seed"]) == ("eos_token", None)
    assert details["tokens"][-1] == {"id": EOS, "text": "</s>", "logprob": -1, "special": True}
    assert "".join(token["text"] for token in details["tokens"][:-1]) == "the sky 🤗"
    assert [(token["text"], token["logprob"]) for token in details["prefill"]] == [("Q", None), (":", -1)]
    headers = response.headers
    assert (headers["x-prompt-tokens"], headers["x-compute-characters"]) == ("2", "2")
    assert int(headers["x-generated-tokens"]) == details["generated_tokens"] == len(details["tokens"])
    assert int(headers["x-total-time"]) >= int(headers["x-inference-time"]) >= int(headers["x-time-per-token"])
    assert (await router.http.post("/generate", json={"inputs": "Q:"})).json() == {"generated_text": "the sky 🤗"}


async def test_a_stream_keeps_the_stop_text(router):
    router.say("the sky is blue")
    *events, last = events_of(await router.http.post("/generate_stream", json=body(stop=["ky i"], details=True)))
    assert "".join(event["token"]["text"] for event in [*events, last]) == last["generated_text"] == "the sky i"
    assert [(e["index"], e["generated_text"], e["details"]) for e in events] == [
        (i + 1, None, None) for i in range(len(events))
    ]
    assert last["details"] == {
        "finish_reason": "stop_sequence",
        "generated_tokens": last["index"],
        "seed": None,
        "input_length": 2,
    }


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (None, "Q:yes"),
        ("---\n: [broken\n---\n", "Q:yes"),
        ("---\r\npipeline_tag: text-generation\r\n---\r\n", "Q:yes"),
        ("\ufeff---\npipeline_tag: summarization\n---\n# Title", "yes"),
    ],
)
async def test_the_root_route_returns_the_full_text_by_the_pipeline_tag(tmp_path, card, expected):
    if card is not None:
        (tmp_path / "README.md").write_bytes(card.encode())
    async with fake_router(write_tokenizer(tmp_path)) as router:
        router.say("yes")
        assert (await router.http.post("/", json=body())).json() == [{"generated_text": expected}]
        assert (await router.http.post("/", json=body(return_full_text=False))).json() == [{"generated_text": "yes"}]
        assert events_of(await router.http.post("/", json=body() | {"stream": True}))[-1]["generated_text"] == expected


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({}, 0),
        ({"temperature": 1, "seed": 1}, 0),
        ({"do_sample": True}, 1),
        ({"top_k": 3}, 1),
        ({"temperature": 0.5}, 0.5),
    ],
)
async def test_what_implies_sampling(router, parameters, temperature):
    await router.http.post("/generate", json=body(max_new_tokens=1, **parameters))
    assert router.shard.steps[-1].admitted[0].sampling.temperature == temperature


async def test_best_of_lists_the_others(router):
    request = body(best_of=2, do_sample=True, details=True, max_new_tokens=2)
    details = (await router.http.post("/generate", json=request)).json()["details"]
    [other] = details["best_of_sequences"]
    assert other["seed"] != details["seed"]
    assert {"generated_text", "tokens", "prefill", "finish_reason"} < other.keys()


async def test_refusals_name_the_field_and_have_one_status_on_every_route(router):
    cases = {
        "temperature": body(temperature=0),
        "top_p": body(top_p=1.0),
        "top_k": body(top_k=0.01),
        "seed": body(seed=2**64),
        "max_new_tokens": body(max_new_tokens=1023),
        "top_n_tokens": body(top_n_tokens=21),
        "best_of": body(best_of=2),
        "adapter_id": body(adapter_id="other"),
        "grammar": body(grammar={"type": "json", "value": "{"}),
        "inputs": body(""),
    }
    for field, request in cases.items():
        for route in ("/generate", "/generate_stream", "/"):
            response = await router.http.post(route, json=request)
            assert (response.status_code, response.json()["error_type"]) == (422, "validation")
            assert f"{field}`" in response.json()["error"]


def test_a_kind_of_an_error_has_that_errors_status():
    assert [error_response(kind("")).status_code for kind in (DroppedError, UnknownVersionError)] == [429, 404]


async def test_a_failure_is_424_or_an_event(router):
    router.shard.poison = router.model.tokenizer.encode("Q")[0]
    error = {"error": "the model's output was not finite", "error_type": "generation"}
    response = await router.http.post("/generate", json=body())
    assert (response.status_code, response.json()) == (424, error)
    assert events_of(await router.http.post("/generate_stream", json=body())) == [error]


async def test_tokenize_and_info(router):
    tokens = (await router.http.post("/tokenize", json=body("é the"))).json()
    assert [(token["text"], token["start"], token["stop"]) for token in tokens] == [("é", 0, 1)] * 2 + [(" the", 1, 5)]
    assert (await router.http.post("/tokenize", json=body("é the", truncate=1))).json() == tokens[-1:]
    info = (await router.http.get("/info")).json()
    assert (info["model_id"], info["max_total_tokens"], info["model_pipeline_tag"]) == ("fake", 1024, "text-generation")


async def test_dashboards_find_tgis_metrics(router):
    before = await scrape(router)
    await router.http.post("/generate", json=body(max_new_tokens=5))
    await router.http.post("/generate", json=body(""))
    await router.http.post("/v1/completions", json={"model": "random name", "prompt": "a"})
    after = await scrape(router)
    expected = {
        ("tgi_request_count",): 3,
        ("tgi_request_success",): 1,
        ("tgi_request_failure", "validation"): 2,
        ("tgi_batch_inference_count", "prefill"): 1,
        ("tgi_batch_inference_success", "decode"): 4,
        ("tgi_batch_forward_duration_count", "decode"): 4,
        ("tgi_request_generated_tokens_sum",): 5,
        ("tgi_request_queue_duration_bucket", "+Inf"): 1,
        ("tgi_queue_size",): 0,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert "random name" not in str(after)
