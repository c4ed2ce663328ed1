from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from tests.support.servers import Server
from tests.support.tensor_models import assert_close, extremes, write_types

models = pytest.mark.parametrize("model", ["minilm", "ranker", "scripted"])


@pytest.fixture(scope="module")
def stubs(repository_server):
    with grpc.insecure_channel(repository_server.address) as channel:
        yield SimpleNamespace(
            prediction=prediction_service_pb2_grpc.PredictionServiceStub(channel),
            model=model_service_pb2_grpc.ModelServiceStub(channel),
        )


def request_of(model, inputs, **fields):
    tensors = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
    return predict_pb2.PredictRequest(model_spec={"name": model}, inputs=tensors, **fields)


def arrays_of(reply):
    return {name: tf.make_ndarray(tensor) for name, tensor in reply.outputs.items()}


@models
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip], ids=["plain", "gzip"])
def test_predict(stubs, direct_runs, model, compression):
    inputs, expected = direct_runs[model]
    reply = stubs.prediction.Predict(request_of(model, inputs), compression=compression)
    assert_close(arrays_of(reply), expected)
    spec = reply.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == (
        model,
        7 if model == "ranker" else 1,
        "serving_default",
    )


def test_options_are_refused_but_for_the_callers_label(stubs, direct_runs):
    inputs, expected = direct_runs["ranker"]
    labelled = request_of("ranker", inputs, client_id=b"a", request_options={"client_id": b"a"})
    assert_close(arrays_of(stubs.prediction.Predict(labelled)), expected)
    values = {"return_stoptokens": [1], "handshake": {"estimated_payload_bytes": 1}}
    for name in set(labelled.request_options.DESCRIPTOR.fields_by_name) - {"client_id"}:
        with pytest.raises(grpc.RpcError, match=f"request_options.{name}` is not supported"):
            stubs.prediction.Predict(request_of("ranker", inputs, request_options={name: values.get(name, 1)}))


def test_lists_a_filter_and_a_version(stubs, direct_runs):
    inputs, expected = direct_runs["ranker"]
    request = request_of("ranker", {}, output_filter=["scores"])
    request.model_spec.version.value = 7
    # With fewer values than the shape holds, make_tensor_proto writes a short list.
    request.inputs["item"].CopyFrom(tf.make_tensor_proto(inputs["item"][0], shape=[2]))
    request.inputs["features"].CopyFrom(tf.make_tensor_proto(0.0, shape=[2, 4]))
    request.inputs["features"].float_val[:] = inputs["features"][0].tolist() * 2
    assert request.inputs["item"].int64_val == [9]
    assert_close(arrays_of(stubs.prediction.Predict(request)), {"scores": expected["scores"][[0, 0]]})


def test_every_type_comes_back_as_it_went(tmp_path):
    write_types(tmp_path / "types/1")
    with Server("--model-repository", tmp_path) as server, grpc.insecure_channel(server.address) as channel:
        predict = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict
        for part in (slice(None), slice(1, 2)):  # a single value travels in a list
            inputs = {name: array[part] for name, array in extremes().items()}
            outputs = arrays_of(predict(request_of("types", inputs)))
            assert_close(outputs, {f"{name}_out": array for name, array in inputs.items()}, tolerance=0)
        for values in ([1.5], [1.5, -(2.0**100)]):
            request = request_of("types", extremes() | {"float32": np.array(values, tf.bfloat16.as_numpy_dtype)})
            assert predict(request).outputs["float32_out"].float_val == values


@models
def test_rest(repository_server, direct_runs, model):
    inputs, expected = direct_runs[model]
    url, columns = f"{repository_server.url}/v1/models/{model}:predict", {n: a.tolist() for n, a in inputs.items()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    outputs = httpx.post(url, json={"inputs": columns}).json()["outputs"]
    predictions = httpx.post(url, json={"instances": rows}).json()["predictions"]
    if len(expected) == 1:
        outputs, predictions = dict.fromkeys(expected, outputs), [dict.fromkeys(expected, row) for row in predictions]
    assert_close({name: np.float32(values) for name, values in outputs.items()}, expected)
    assert_close({name: np.float32([row[name] for row in predictions]) for name in predictions[0]}, expected)


def test_classify_regress_and_both(stubs, direct_runs):
    inputs, expected = direct_runs["ranker"]

    def example(features=None, item=None):
        example = tf.train.Example()
        if features is not None:
            example.features.feature["features"].float_list.value.extend(features)
        if item is not None:
            example.features.feature["item"].int64_list.value.append(item)
        return example

    spec = {"name": "ranker"}
    listed = {"example_list": {"examples": list(map(example, inputs["features"], inputs["item"]))}}
    classified = stubs.prediction.Classify(classification_pb2.ClassificationRequest(model_spec=spec, input=listed))
    rows = [row.classes for row in classified.result.classifications]
    assert [[each.label for each in row] for row in rows] == [["skip", "read", "share"]] * 3
    regressed = stubs.prediction.Regress(regression_pb2.RegressionRequest(model_spec=spec, input=listed))
    scores, values = (
        [[each.score for each in row] for row in rows],
        [[each.value] for each in regressed.result.regressions],
    )
    assert_close({"scores": np.float32(scores), "outputs": np.float32(values)}, expected)
    assert classified.model_spec.version.value == regressed.model_spec.version.value == 7

    tasks = [{"model_spec": spec, "method_name": f"tensorflow/serving/{name}"} for name in ("regress", "classify")]
    first, second = stubs.prediction.MultiInference(
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=listed)
    ).results
    assert (first.regression_result, second.classification_result) == (regressed.result, classified.result)

    shared = {"examples": [example(item=9)] * 2, "context": example(features=inputs["features"][0])}
    request = regression_pb2.RegressionRequest(model_spec=spec, input={"example_list_with_context": shared})
    assert [each.value for each in stubs.prediction.Regress(request).result.regressions] == pytest.approx(values[0] * 2)


def test_metadata_and_status_are_the_same_over_rest(stubs, repository_server):
    def signature_of(model):
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": model}, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        assert stubs.prediction.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
        over_rest = httpx.get(f"{repository_server.url}/v1/models/{model}/metadata").json()["metadata"]
        assert json_format.ParseDict(over_rest["signature_def"], type(signatures)()) == signatures
        signature = signatures.signature_def["serving_default"]
        return {
            name: (info.dtype, tf.TensorShape(info.tensor_shape))
            for name, info in {**signature.inputs, **signature.outputs}.items()
        }

    minilm = signature_of("minilm")
    assert minilm["input_ids"] == (tf.int64.as_datatype_enum, [None, None])
    assert minilm["last_hidden_state"] == (tf.float32.as_datatype_enum, [None, None, 384])
    assert signature_of("scripted")["item"][1].rank is None

    reply = stubs.model.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "ranker"}))
    [status] = reply.model_version_status
    assert (status.version, status.state, status.status.error_code) == (7, status.AVAILABLE, 0)
    assert json_format.Parse(httpx.get(f"{repository_server.url}/v1/models/ranker").text, type(reply)()) == reply
