import asyncio
import gzip
import json
import math

import grpc
import numpy as np
import pytest
from prometheus_client import REGISTRY

from phalanx.internal import kserve_pb2
from phalanx.internal import tfserving_pb2 as pb
from phalanx_router.api.common import tensors
from phalanx_router.api.tfserving import examples, values
from phalanx_router.errors import InvalidRequestError
from tests.support.fake_shard import fake_router
from tests.support.tensor_models import extremes

SERVICE, STATUS = "/tensorflow.serving.PredictionService", "/tensorflow.serving.ModelService/GetModelStatus"
PREDICT = f"{SERVICE}/Predict"
NAMED = {"model_spec": {"name": "scale"}}
ROW = {"dtype": "DT_FLOAT", "float_val": [1, 2, 3]}


def tensor(shape, **fields):
    return pb.Tensor(tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)


def request(name="scale", inputs=None, output_filter=(), **spec):
    inputs = {"x": tensor([1, 3], **ROW)} if inputs is None else inputs
    return pb.PredictRequest(model_spec={"name": name, **spec}, inputs=inputs, output_filter=output_filter)


def predict(served, *arguments, **fields):
    return served.ask(PREDICT, request(*arguments, **fields), pb.PredictResponse)


def listed(*rows, context=None):
    def example(features):
        kinds = {int: "int64_list", float: "float_list", bytes: "bytes_list"}
        return {
            "features": {"feature": {name: {kinds[type(row[0])]: {"value": row}} for name, row in features.items()}}
        }

    given = {"examples": list(map(example, rows))}
    return {"example_list_with_context": given | {"context": example(context)}} if context else {"example_list": given}


def test_versions_filters_and_shapes(served):
    reply = predict(served)
    assert reply.model_spec == pb.ModelSpec(name="scale", version={"value": 2}, signature_name="serving_default")
    assert dict(reply.outputs) == {
        "y": tensor([1, 3], dtype="DT_FLOAT", float_val=[3, 6, 9]),
        "total": tensor([1], dtype="DT_FLOAT", float_val=[18]),
    }
    reply = predict(served, output_filter=["total"], version={"value": 1}, signature_name="serving_default")
    assert (reply.model_spec.version.value, list(reply.outputs), reply.outputs["total"].float_val) == (
        1,
        ["total"],
        [12],
    )


@pytest.mark.parametrize(
    ("shape", "fields", "totals"),
    [
        ([2, 3], {"tensor_content": np.arange(6, dtype="<f4").tobytes()}, [9, 36]),
        ([2, 3], {"float_val": [1, 2]}, [15, 18]),
        ([2, 3], {}, [0, 0]),
        ([0, 3], {}, []),
        ([20_000, 3], {"float_val": [1] * 30_000}, [9] * 20_000),
        ([1, 3], {"dtype": "DT_BFLOAT16", "half_val": [0x3FC0, 0xC000]}, [-7.5]),
    ],
)
def test_the_ways_to_fill_a_tensor(served, shape, fields, totals):
    reply = predict(served, inputs={"x": tensor(shape, **{"dtype": "DT_FLOAT"} | fields)})
    assert reply.outputs["total"] == tensor(shape[:1], dtype="DT_FLOAT", float_val=totals)


def typed_lists():
    names = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}
    fields = dict.fromkeys(["int8", "int16", "int32", "uint8", "uint16"], "int")
    return {
        name: tensor(
            [2],
            dtype=f"DT_{names.get(name, name.upper())}",
            **{
                f"{(names | fields).get(name, name).lower()}_val": (
                    array.view("u2") if name == "float16" else array
                ).tolist()
            },
        )
        for name, array in extremes().items()
    }


def test_every_list_in_both_directions(served):
    assert dict(predict(served, "types", typed_lists()).outputs) == {f"{n}_out": t for n, t in typed_lists().items()}
    raw = {"bool": tensor([2], dtype="DT_BOOL", tensor_content=b"\0\xff"), "string": tensor([2], dtype="DT_STRING")}
    outputs = predict(served, "types", typed_lists() | raw).outputs
    assert (outputs["bool_out"].bool_val, outputs["string_out"].string_val) == ([False, True], [b"", b""])


def test_each_failure_has_its_status(served):
    def num_dropped():
        return (
            REGISTRY.get_sample_value("phalanx_requests_ended_total", {"api": "tfserving", "outcome": "dropped"}) or 0
        )

    dropped = num_dropped()
    for message, status, code in [
        (request("other"), "FAILED_PRECONDITION: no such tensor model; this server has broken, lookup", 404),
        (request(version={"value": 0}), "NOT_FOUND: scale has no such version; it serves 1, 2", 404),
        (request("broken"), "UNAVAILABLE: broken is not ready: version 1:", 503),
        (request("overloaded"), "RESOURCE_EXHAUSTED: the request waited", 429),
        (request(version_label="canary"), "INVALID_ARGUMENT: `version_label` `canary` is unknown", 400),
        (request(signature_name="other"), "INVALID_ARGUMENT: `signature_name` `other` is unknown", 400),
        (request(""), "INVALID_ARGUMENT: `model_spec` must name", 400),
    ]:
        assert served.refusal(PREDICT, message).startswith(status)
        spec = message.model_spec
        choice = {"version": "/versions/0", "version_label": "/labels/canary"}.get(
            spec.WhichOneof("version_choice"), ""
        )
        body = {"instances": [[1, 2, 3]], "signature_name": spec.signature_name}
        reply = served.http.post(f"/v1/models/{spec.name}{choice}:predict", json=body)
        assert reply.status_code == code and reply.json()["error"].startswith(status.partition(": ")[2])
    assert num_dropped() == dropped + 2


def test_a_bad_tensor_is_told_what_was_expected(served):
    def x(shape=(1, 3), **changes):
        return request(inputs={"x": tensor(shape, **ROW | changes)})

    def of_type(name, shape=(1,), **fields):
        return request("types", typed_lists() | {name: tensor(shape, **fields)})

    for message, problem in [
        *((x(shape), "`x` must have the shape [any, 3], not") for shape in ([], [3], [1, 4], [-1, 3], [2**63 - 1, 3])),
        *((x([size, 3]), "`x` brings the inputs to more than 4194304 bytes") for size in (2**20, 2**62)),
        (x([1] * 100_000), "`x` must have at most 32 axes"),
        (x(dtype="DT_DOUBLE"), "`x` must have the type float32, not float64"),
        (x(dtype=8), "`x` must have one of the types DT_BOOL, "),
        (x(float_val=[1] * 4), "`x` must hold 3 values to fill its shape, not 4"),
        (x(float_val=[], tensor_content=bytes(8)), "`x` must hold 12 bytes to fill its shape, not 8"),
        (
            x(float_val=[], int_val=[1]),
            "`x` must have its values in either `tensor_content` or `float_val`, but has int_val",
        ),
        (x(tensor_content=bytes(12)), "but has tensor_content and float_val"),
        (request(inputs={"x": pb.Tensor(tensor_shape={"unknown_rank": True}, **ROW)}), "`x` must have a known shape"),
        (request(inputs={"z" * 100_000: tensor([1, 3], **ROW)}), "but the model's inputs are x"),
        (request(inputs={}), "`inputs` must include `x`"),
        (pb.PredictRequest(**NAMED, request_options={"deterministic_mode": 1}), "deterministic_mode` is not supported"),
        (pb.PredictRequest(**NAMED, predict_streamed_options=b"\x08\1"), "`predict_streamed_options` is not supported"),
        (request(output_filter=["z"]), "has `z`, but the model's outputs are y, total"),
        (request(output_filter=["y", "y"]), "`output_filter` has `y` twice"),
        (of_type("uint8", dtype="DT_UINT8", int_val=[256]), "`uint8` must hold uint8 values, from 0 to 255"),
        (of_type("float16", dtype="DT_HALF", half_val=[-1]), "from 0 to 65535"),
        (of_type("string", dtype="DT_STRING", tensor_content=b"\1a"), "must have its values in `string_val`"),
        (of_type("string", [400_000], dtype="DT_STRING", string_val=[bytes(10**6)]), "more than 4194304 bytes"),
    ]:
        assert (refusal := served.refusal(PREDICT, message)).startswith("INVALID_ARGUMENT") and problem in refusal


def test_status_and_metadata(served):
    def status(name, **spec):
        asked = pb.GetModelStatusRequest(model_spec={"name": name, **spec})
        return served.ask(STATUS, asked, pb.GetModelStatusResponse).model_version_status

    assert [(each.version, each.state) for each in status("scale")] == [(2, 30), (1, 30)]
    [broken] = status("broken", version={"value": 1})
    assert (broken.state, broken.status.error_code) == (50, 2) and "model.onnx" in broken.status.error_message
    for spec in ({"name": "other"}, {"name": "scale", "version": {"value": 3}}):
        assert served.refusal(STATUS, pb.GetModelStatusRequest(model_spec=spec)).startswith("NOT_FOUND")
    asked = pb.GetModelMetadataRequest(model_spec={"name": "scale"}, metadata_field=["graph"])
    assert "`metadata_field` must be signature_def" in served.refusal(f"{SERVICE}/GetModelMetadata", asked)

    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for path, numbers in (("scale", "21"), ("scale/versions/1", "1")):
        expected = {"model_version_status": [{"version": number, **available} for number in numbers]}
        assert served.http.get(f"/v1/models/{path}").json() == expected
    reply = served.http.get("/v1/models/scale/versions/1/metadata").json()
    assert reply["model_spec"] == {"name": "scale", "signature_name": "", "version": "1"}
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "3", "name": ""}], "unknown_rank": False}
    signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["inputs"] == {"x": {"name": "x", "dtype": "DT_FLOAT", "tensor_shape": shape}}
    for path, code in (
        ("other/metadata", 404),
        ("scale/versions/3", 404),
        ("scale/versions/x", 400),
        ("scale/labels/x", 400),
    ):
        reply = served.http.get(f"/v1/models/{path}")
        assert reply.status_code == code and isinstance(reply.json()["error"], str)


def test_examples_over_grpc(served):
    def asked(name, *rows, **options):
        return pb.ExamplesRequest(model_spec={"name": name}, input=listed(*rows, **options))

    reply = served.ask(
        f"{SERVICE}/Classify", asked("lookup", {"ids": [1, 2]}, {"ids": [3, 0]}), pb.ClassificationResponse
    )
    pairs = [[(each.label, each.score) for each in row.classes] for row in reply.result.classifications]
    assert pairs == [[("low", 10), ("high", 20)], [("low", 30), ("high", 0)]]
    reply = served.ask(f"{SERVICE}/Regress", asked("lookup", {}, {}, context={"ids": [2]}), pb.RegressionResponse)
    assert [each.value for each in reply.result.regressions] == [20, 20]

    for method, message, problem in [
        ("Classify", asked("lookup"), "`examples` must number from 1"),
        ("Classify", asked("lookup", {"ids": [1]}), "its config has 2 `labels`, but `values` has 1 scores"),
        ("Classify", asked("scale", {"x": [1, 2, 3]}), "or one named `scores`, but has y (float32), total (float32)"),
        ("Regress", asked("lookup", {"ids": [1, 2]}), "needs one value per example"),
        ("Regress", asked("lookup", {"ids": [1, 2]}, {"ids": [1]}), "`ids` has from 1 to 2 values"),
        ("Regress", asked("lookup", {"ids": [1]}, {}), "`examples.1` must have the same features"),
        ("Regress", asked("lookup", {"ids": [1]}, context={"ids": [1]}), "but not in both"),
        ("Regress", asked("lookup", {"ids": [1.0]}), "must hold only int64 values, but has a float"),
        ("Regress", asked("lookup", {"ids": [1], "label": [1]}), "has `label`, but the model's inputs are ids"),
        ("Regress", asked("scale", {"x": [1.0]}), "`x` must have 3 values in an example, not 1"),
        ("Regress", asked("lookup", *[{}] * 1000, context={"ids": [1] * 1000}), "more than 4194304 bytes"),
    ]:
        assert problem in served.refusal(f"{SERVICE}/{method}", message)
    for tasks, problem in [
        ([], "must have the method"),
        ([("lookup", "predict")], "must have the method"),
        ([("lookup", "regress")] * 2, "twice"),
        ([("lookup", "regress"), ("scale", "classify")], "the same model"),
    ]:
        tasks = [{"model_spec": {"name": name}, "method_name": f"tensorflow/serving/{kind}"} for name, kind in tasks]
        message = pb.MultiInferenceRequest(tasks=tasks, input=listed({"ids": [1]}))
        assert problem in served.refusal(f"{SERVICE}/MultiInference", message)


def test_labels_may_be_an_output():
    def classified(labels=None, **outputs):
        return [list(row) for row in examples.classified({"scores": np.array([[0.5, 0.25]]), **outputs}, 1, labels)]

    assert classified(other=np.zeros(1)) == [[("0", 0.5), ("1", 0.25)]]
    assert classified(classes=np.array([[b"cat", b"dog"]], object)) == [[("cat", 0.5), ("dog", 0.25)]]
    assert classified(["a", "b", "c"], classes=np.array([[2, 7]])) == [[("c", 0.5), ("7", 0.25)]]
    with pytest.raises(InvalidRequestError, match="for each score"):
        classified(classes=np.array([1]))


def test_rest_rows_columns_and_examples(served):
    def post(path, **body):
        return served.http.post(f"/v1/models/{path}", content=json.dumps(body)).json()

    rows = [{"y": [2, 4, 6], "total": 12}, {"y": [0, 1, 0], "total": 1}]
    for instances in ([[1, 2, 3], [0, 0.5, 0]], [{"x": [1, 2, 3]}, {"x": [0, 0.5, 0]}]):
        assert post("scale/versions/1:predict", instances=instances) == {"predictions": rows}
    assert post("scale:predict", inputs=[[1, 2, math.inf]]) == {
        "outputs": {"y": [[3, 6, math.inf]], "total": [math.inf]}
    }
    assert post("lookup:predict", inputs={"ids": [[1], [2]]}) == {"outputs": [[10], [20]]}
    assert post("scale:predict", instances=[[1, 1, 1]] * 9000) == {"predictions": [{"y": [3] * 3, "total": 9}] * 9000}

    strings = ["🤗", {"b64": "aGk"}, {"b64": "aGk=\n"}]
    assert post("strings:predict", instances=[strings]) == {"predictions": [["🤗", "hi", "hi"]]}
    assert values.to_json("image_bytes", np.array(b"hi", object)) == {"b64": "aGk="}
    assert values.to_json("text", np.array([b"hi", b"\xff"], object)) == ["hi", {"b64": "/w=="}]
    columns = {name: array.tolist() for name, array in extremes().items()} | {"string": ["a"]}
    assert post("types:predict", inputs=columns) == {"outputs": {f"{name}_out": each for name, each in columns.items()}}

    assert post("lookup:classify", examples=[{"ids": [1, 2]}]) == {"results": [[["low", 10], ["high", 20]]]}
    assert post("lookup:regress", examples=[{}, {}], context={"ids": 3}) == {"results": [30, 30]}


def test_bad_rest_bodies_are_refused_by_name(served):
    columns = {name: array.tolist() for name, array in extremes().items()} | {"string": ["a"]}
    for model, body, problem in [
        ("scale", {}, "`body` must have either"),
        ("scale", {"instances": [[1, 2, 3]], "inputs": [[1, 2, 3]]}, "`body` must have either"),
        ("scale", {"instances": []}, "`instances` must not be empty"),
        ("scale", {"instances": [1, 2, 3]}, "`x` must have the shape [any, 3], not [3]"),
        *(("scale", {"instances": [[1, 2, 3], row]}, "`x` is ragged") for row in ([1, 2], 1, "abc", {"x": [1, 2, 3]})),
        ("scale", {"instances": [{"x": [1, 2, 3]}, [1, 2, 3]]}, "`instances.1` must be an object"),
        *(("scale", {"inputs": [[1, 2, odd]]}, "`x` must hold only float32") for odd in ([3], "3", None, True, {})),
        *(("scale", {"inputs": [[1, 2, huge]]}, "too large for float32") for huge in (1e39, 10**400)),
        ("scale", {"inputs": json.loads("[" * 100 + "]" * 100)}, "at most 32 axes"),
        ("scale", '{"inputs": ' + "[" * 100_000, "`body` is invalid"),
        ("scale", '{"inputs": [' + "[1]," * 600_000 + "[1]]}", "`body` has more than 524288 of the characters `[{:`"),
        ("lookup", {"inputs": [[1.0]]}, "`ids` must hold only int64 values, but has a float"),
        ("lookup", {"inputs": [[2**63]]}, "`ids` must hold int64 values, from"),
        ("strings", {"inputs": [[{"b64": "é!"}]]}, "not Base64"),
        ("strings", {"inputs": [["\ud83d"]]}, "`body` is invalid"),
        ("types", {"inputs": [1]}, "`inputs` must name its values"),
        ("types", {"inputs": columns | {"uint64": [-1]}}, "from 0 to 18446744073709551615"),
    ]:
        reply = served.http.post(f"/v1/models/{model}:predict", content=body if type(body) is str else json.dumps(body))
        assert reply.status_code == 400 and problem in reply.json()["error"]


@pytest.mark.parametrize("shape", [(), (0, 3), (50,), (9, 3), (2, 2, 20)])
def test_an_array_is_the_same_json_in_steps(monkeypatch, shape):
    monkeypatch.setattr(tensors, "STEP", 7)
    array = np.arange(math.prod(shape)).reshape(shape)
    assert json.dumps(tensors.nested(array), default=list) == json.dumps(array.tolist())


def test_gzip_is_inflated_only_up_to_the_limit(served):
    def post(content, accepted="gzip"):
        headers = {"content-encoding": "gzip", "accept-encoding": accepted}
        return served.http.post("/v1/models/lookup:predict", content=gzip.compress(content), headers=headers)

    for accepted, encoding in (("br, gzip;q=0.5", "gzip"), ("gzip; q=0.0", None), ("identity", None)):
        reply = post(b'\xef\xbb\xbf{"inputs": [[1]]}', accepted)
        assert (reply.json(), reply.headers.get("content-encoding")) == ({"outputs": [[10]]}, encoding)
    assert post(b" " * 5_000_000).status_code == 413

    gzipped = {"compression": grpc.Compression.Gzip}
    assert served.ask(PREDICT, request(), pb.PredictResponse, **gzipped).outputs["total"].float_val == [18]
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        served.ask(PREDICT, request(output_filter=["y" * 5_000_000]), pb.PredictResponse, **gzipped)


@pytest.mark.parametrize("is_on", [False, True])
async def test_grpc_replies_are_compressed_if_asked_for(tokenizer_directory, is_on):
    received = []

    async def relay(reader, writer):
        async def pass_on(source, sink, seen):
            while chunk := await source.read(1 << 16):
                seen.append(chunk)
                sink.write(chunk)
            sink.close()

        from_server, to_server = await asyncio.open_connection("127.0.0.1", router.ports["grpc_port"])
        await asyncio.gather(pass_on(reader, to_server, []), pass_on(from_server, writer, received))

    async with (
        fake_router(tokenizer_directory, grpc_gzip=is_on) as router,
        await asyncio.start_server(relay, "127.0.0.1", 0) as between,
        grpc.aio.insecure_channel(f"127.0.0.1:{between.sockets[0].getsockname()[1]}") as channel,
    ):
        text = {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"sky"]}}
        asked = kserve_pb2.ModelInferRequest(model_name="fake", id="x" * 100_000, inputs=[text])
        reply = await channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(asked.SerializeToString())
    assert len(reply) > 100_000 and (sum(map(len, received)) < 10_000) == is_on
