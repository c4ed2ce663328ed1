import json
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.checkpoints import SMOLLM2
from tests.support.tensor_models import assert_close

PROMPTS = ["The capital of France is", "Größe, 你好 and 🤗 are"]
NEW_TOKENS = 8
both = pytest.mark.parametrize("module", [tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
encodings = pytest.mark.parametrize(
    ("module", "encoding", "options"),
    [
        (tritonclient.grpc, {}, {}),
        (tritonclient.grpc, {}, {"compression_algorithm": "gzip"}),
        (tritonclient.http, {}, {}),
        (tritonclient.http, {}, {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"}),
        (tritonclient.http, {"binary_data": False}, {}),
    ],
)


def connect(module, server):
    return module.InferenceServerClient(
        server.url.removeprefix("http://") if module is tritonclient.http else server.address
    )


def inputs(module, prompt, max_tokens=NEW_TOKENS, encoding=None, **flags):
    """As the sample client of Triton's vLLM back end sends them, with numbers as strings."""
    texts = {
        "text_input": prompt,
        "sampling_parameters": json.dumps({"temperature": "0", "max_tokens": f"{max_tokens}"}),
    }
    arrays = [(name, "BYTES", np.array([text.encode()], dtype=object)) for name, text in texts.items()]
    arrays += [(name, "BOOL", np.array([value])) for name, value in flags.items()]
    return [
        module.InferInput(name, [1], kind).set_data_from_numpy(array, **encoding or {}) for name, kind, array in arrays
    ]


def plain(reply):
    return reply if isinstance(reply, dict) else MessageToDict(reply, preserving_proto_field_name=True)


def text_of(result):
    [text] = result.as_numpy("text_output")
    return text if isinstance(text, str) else text.decode()


@pytest.fixture(scope="module")
def expected(server):
    return [server.client.generate(prompt, max_new_tokens=NEW_TOKENS) for prompt in PROMPTS]


@both
def test_probes_and_descriptions(server, module):
    with connect(module, server) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(SMOLLM2, "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in plain(client.get_server_metadata())["extensions"]
        metadata, config = plain(client.get_model_metadata(SMOLLM2)), plain(client.get_model_config(SMOLLM2, "1"))
        with pytest.raises(InferenceServerException, match="no such model"):
            client.get_model_metadata("other")
    config = config.get("config", config)
    assert (metadata["name"], metadata["versions"], metadata["inputs"][0]["datatype"]) == (SMOLLM2, ["1"], "BYTES")
    assert (config["backend"], config["model_transaction_policy"]) == ("phalanx", {"decoupled": True})
    assert [(each["name"], each["data_type"], each.get("optional", False)) for each in config["input"][:2]] == [
        ("text_input", "TYPE_STRING", False),
        ("stream", "TYPE_BOOL", True),
    ]
    assert [int(each["dims"][0]) for each in (config["input"][0], config["output"][0])] == [1, -1]
    assert {each["data_type"] for each in config["output"]} == {"TYPE_STRING", "TYPE_FP32", "TYPE_UINT32"}


@encodings
def test_infer(server, expected, module, encoding, options):
    names = ["text_output", "num_output_tokens", "cumulative_logprob"]
    outputs = [module.InferRequestedOutput(name, **encoding) for name in names]
    with connect(module, server) as client:
        result = client.infer(SMOLLM2, inputs(module, PROMPTS[1], encoding=encoding), outputs=outputs, **options)
        with pytest.raises(InferenceServerException, match="`max_tokens` must be at most"):
            client.infer(SMOLLM2, inputs(module, PROMPTS[1], 1_000_000, encoding), **options)
    assert text_of(result) == PROMPTS[1] + expected[1].text
    assert result.as_numpy("num_output_tokens").tolist() == [NEW_TOKENS]
    assert result.as_numpy("cumulative_logprob")[0] == pytest.approx(sum(token.logprob for token in expected[1].tokens))


def test_a_stream_with_callbacks_outlives_a_bad_request(server, expected):
    replies, texts, open_requests = SimpleQueue(), ["", ""], len(PROMPTS)
    with connect(tritonclient.grpc, server) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer(SMOLLM2, inputs(tritonclient.grpc, ""))
        assert "`text_input` must not be empty" in str(replies.get(timeout=60))
        for index, prompt in enumerate(PROMPTS):
            tensors = inputs(tritonclient.grpc, prompt, stream=True)
            client.async_stream_infer(SMOLLM2, tensors, request_id=str(index), enable_empty_final_response=True)
        while open_requests:
            response = (result := replies.get(timeout=60)).get_response()
            if response.parameters["triton_final_response"].bool_param:
                open_requests -= 1
            else:
                texts[int(response.id)] += text_of(result)
    assert texts == [reply.text for reply in expected]


async def test_a_stream_with_asyncio(server, expected):
    async def requests():
        for index, prompt in enumerate(PROMPTS):
            tensors = inputs(tritonclient.grpc, prompt, stream=True)
            yield {"model_name": SMOLLM2, "inputs": tensors, "request_id": str(index), "parameters": {"top_p": "0.95"}}

    pieces = [[], []]
    async with connect(tritonclient.grpc.aio, server) as client:
        async for result, error in client.stream_infer(requests()):
            assert error is None
            pieces[int(result.get_response().id)].append(text_of(result))
    assert ["".join(each) for each in pieces] == [reply.text for reply in expected]


def tensor_inputs(module, arrays, **encoding):
    described = (
        (module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)), array) for name, array in arrays.items()
    )
    return [tensor.set_data_from_numpy(array, **encoding) for tensor, array in described]


@pytest.mark.parametrize("model", ["minilm", "ranker", "scripted"])
@encodings
def test_tensor_models(repository_server, direct_runs, model, module, encoding, options):
    arrays, expected = direct_runs[model]
    tensors, last = tensor_inputs(module, arrays, **encoding), list(expected)[-1]
    with connect(module, repository_server) as client:
        whole = client.infer(model, tensors, timeout=60_000_000, **options)
        part = client.infer(model, tensors, outputs=[module.InferRequestedOutput(last, **encoding)], **options)
    assert_close({name: whole.as_numpy(name) for name in expected}, expected)
    assert_close(
        {name: array for name in expected if (array := part.as_numpy(name)) is not None}, {last: expected[last]}
    )


@both
def test_tensor_models_are_described(repository_server, module):
    with connect(module, repository_server) as client:
        assert client.is_model_ready("ranker", "7") and not client.is_model_ready("ranker", "1")
        metadata, config = plain(client.get_model_metadata("minilm")), plain(client.get_model_config("ranker"))
        assert plain(client.get_model_metadata("scripted"))["inputs"][0]["name"] == "features"
    [output], config = metadata["outputs"], config.get("config", config)
    assert (metadata["versions"], output["datatype"], list(map(int, output["shape"]))) == (["1"], "FP32", [-1, -1, 384])
    described = [(each["name"], each["data_type"], list(map(int, each.get("dims", [])))) for each in config["input"]]
    assert (config["max_batch_size"], described) == (64, [("features", "TYPE_FP32", [4]), ("item", "TYPE_INT64", [])])


def test_a_stream_of_tensors_keeps_its_order(repository_server, direct_runs):
    replies = SimpleQueue()
    with connect(tritonclient.grpc, repository_server) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for model, (arrays, _) in direct_runs.items():  # the slowest is first
            client.async_stream_infer(model, tensor_inputs(tritonclient.grpc, arrays))
        for _, expected in direct_runs.values():
            result = replies.get(timeout=60)
            assert_close({name: result.as_numpy(name) for name in expected}, expected)
