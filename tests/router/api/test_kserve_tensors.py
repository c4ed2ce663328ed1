import json

import numpy as np
import pytest

from phalanx.internal import kserve_pb2 as pb
from phalanx_router.api.kserve.tensors import to_json
from phalanx_router.errors import InvalidRequestError
from tests.support.tensor_models import extremes

SERVICE = "/inference.GRPCInferenceService"
INFER = f"{SERVICE}/ModelInfer"
X = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
RAW_STRINGS = b"\0\0\0\0" + b"\5\0\0\0" + "🤗\0".encode()


def request(model="scale", raw=b"\0\0\x80\x3f" * 3, fields=None, **changes):
    raw_contents = [] if "contents" in changes else [raw]
    return pb.ModelInferRequest(model_name=model, inputs=[X | changes], raw_input_contents=raw_contents, **fields or {})


def every_type():
    """Each one's description, values and raw bytes."""
    for name, array in extremes().items():
        datatype = name.upper().replace("FLOAT", "FP").replace("STRING", "BYTES")
        raw = RAW_STRINGS if name == "string" else array.tobytes()
        yield {"name": name, "datatype": datatype, "shape": [2]}, array.tolist(), raw


def test_every_datatype_raw_and_typed(served):
    raw_of = {f"{tensor['name']}_out": (tensor["datatype"], raw) for tensor, _, raw in every_type()}

    def infer(inputs, raw=()):
        asked = pb.ModelInferRequest(model_name="types", inputs=inputs, raw_input_contents=raw)
        reply = served.ask(INFER, asked, pb.ModelInferResponse)
        return {
            each.name: (each.datatype, raw) for each, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }

    tensors, _, raws = zip(*every_type(), strict=True)
    assert infer(tensors, raws) == raw_of
    typed = []
    for tensor, values, _ in every_type():
        kind = tensor["datatype"].lower()
        field = kind.rstrip("12368") if "int" in kind and "64" not in kind else kind
        # FP16 has no list, so it can only be empty.
        typed.append(tensor | ({"shape": [0]} if kind == "fp16" else {"contents": {f"{field}_contents": values}}))
    assert infer(typed) == raw_of | {"float16_out": ("FP16", b"")}


def test_every_datatype_in_json_and_binary(served):
    def post(inputs, raws=(), **fields):
        described = json.dumps({"inputs": inputs, **fields}, default=bytes.decode).encode()
        headers = {"inference-header-content-length": str(len(described))}
        return served.http.post("/v2/models/types/infer", content=b"".join([described, *raws]), headers=headers)

    tensors, values, raws = zip(*every_type(), strict=True)
    outputs = [{"name": f"{tensor['name']}_out"} for tensor in tensors]
    plain = [tensor | {"data": data} for tensor, data in zip(tensors, values, strict=True)]
    assert post(plain, outputs=outputs, parameters={"binary_data_output": True}).content.endswith(b"".join(raws))
    binary = [
        tensor | {"parameters": {"binary_data_size": len(raw)}} for tensor, raw in zip(tensors, raws, strict=True)
    ]
    expected = [tensor | output for tensor, output in zip(plain, outputs, strict=True)]
    assert post(binary, raws, outputs=outputs).json()["outputs"] == json.loads(
        json.dumps(expected, default=bytes.decode)
    )
    with pytest.raises(InvalidRequestError, match="with `binary_data`"):
        to_json("y", np.array([b"\xff"], object))


def test_versions_outputs_nesting_and_bfloat16(served):
    fields = {"id": "7", "model_version": "1", "outputs": [{"name": "total"}]}
    reply = served.ask(INFER, request(raw=b"\xc0\x3f" * 3, fields=fields, datatype="BF16"), pb.ModelInferResponse)
    assert (reply.id, reply.model_version, reply.raw_output_contents) == ("7", "1", [np.float32(9).tobytes()])
    for data in ([1, 2, 3], [[1, 2, 3]]):
        reply = served.http.post("/v2/models/scale/infer", json={"inputs": [X | {"data": data}]}).json()
        assert (reply["model_version"], reply["outputs"][0]) == ("2", X | {"name": "y", "data": [3, 6, 9]})


def test_refusals(served):
    for message, problem in [
        (request("other"), "NOT_FOUND: this server has no language model (see --model-id); its tensor models: broken"),
        (request(fields={"model_version": "3"}), "NOT_FOUND: scale has no such version"),
        (request("broken"), "UNAVAILABLE"),
        (request(fields={"parameters": {"timeout": {"int64_param": 1}}}), "RESOURCE_EXHAUSTED: the request's deadline"),
        (request(fields={"parameters": {"timeout": {"int64_param": -1}}}), "INVALID_ARGUMENT: `timeout` must be"),
        (
            request(fields={"parameters": {"priority": {"uint64_param": 1}}}),
            "INVALID_ARGUMENT: `parameters` has `priority`",
        ),
        (request(raw=b"\0"), "INVALID_ARGUMENT: `x` must hold 12 bytes"),
        (request(shape=[2**40, 3]), "INVALID_ARGUMENT: `x` brings the inputs to more than"),
        (request(contents={"fp32_contents": [1]}), "INVALID_ARGUMENT: `x` must hold 3 values"),
        (
            request(contents={"int_contents": [1] * 3}),
            "INVALID_ARGUMENT: `x` must have its FP32 values in `fp32_contents`",
        ),
        (request("strings", RAW_STRINGS, datatype="BYTES"), "INVALID_ARGUMENT: `x` must hold 3 BYTES"),
    ]:
        assert served.refusal(INFER, message).startswith(problem)
    for data, problem in (([[1], [2], [3]], "must be flat, or nested as"), ([1, 2], "must hold 3 values")):
        reply = served.http.post("/v2/models/scale/infer", json={"inputs": [X | {"data": data}]})
        assert reply.status_code == 400 and problem in reply.json()["error"]


def test_descriptions_and_readiness_by_version(served):
    for name, version, code in (("scale", "", 200), ("scale", "1", 200), ("scale", "3", 404), ("broken", "1", 503)):
        reply = served.ask(f"{SERVICE}/ModelReady", pb.ModelRequest(name=name, version=version), pb.ProbeResponse)
        path = f"/v2/models/{name}{version and '/versions/' + version}/ready"
        assert (reply.is_good, served.http.get(path).status_code) == (code == 200, code)
    metadata = served.http.get("/v2/models/scale").json()
    assert (metadata["versions"], metadata["inputs"]) == (["1", "2"], [X | {"shape": [-1, 3]}])
    assert served.http.get("/v2/models/scale/versions/1").json()["versions"] == ["1"]
    config = served.ask(f"{SERVICE}/ModelConfig", pb.ModelRequest(name="scale"), pb.ModelConfigResponse).config
    assert (config.max_batch_size, config.input[0].dims, config.model_transaction_policy.decoupled) == (64, [3], False)
    config = served.ask(f"{SERVICE}/ModelConfig", pb.ModelRequest(name="types"), pb.ModelConfigResponse).config
    assert {each.data_type for each in config.input} == set(range(1, 14))


def test_a_stream_answers_in_order_and_outlives_a_bad_request(served):
    requests = [request(raw=bytes(size), fields={"id": str(index)}) for index, size in enumerate([12, 1] * 20)]
    coders = pb.ModelInferRequest.SerializeToString, pb.ModelStreamInferResponse.FromString
    replies = list(served.channel.stream_stream(f"{SERVICE}/ModelStreamInfer", *coders)(iter(requests)))
    assert [reply.infer_response.id for reply in replies] == [each.id for each in requests]
    assert [(len(each.infer_response.outputs), bool(each.error_message)) for each in replies] == [
        (2, False),
        (0, True),
    ] * 20


def test_a_content_type_changes_no_value_and_must_fit(served):
    def post(parameters):
        body = {"inputs": [X | {"data": [1, 2, 3], "parameters": parameters}], "parameters": parameters}
        return served.http.post("/v2/models/scale/infer", json=body).json()

    assert post({"content_type": "np"})["outputs"] == post({})["outputs"]
    assert "must have the datatype BYTES" in post({"content_type": "str"})["error"]
