"""TF-Serving's gRPC services: PredictionService and ModelService."""

from collections.abc import Sequence
from functools import partial

import grpc

from phalanx.internal import tfserving_pb2 as pb
from phalanx.internal.tensors import Array, Arrays
from phalanx_router.api.common.grpc import STATUS_OF_ERROR, Context, Methods, method, tensor_request
from phalanx_router.api.common.tensors import aside_if_large, distinct, size_of
from phalanx_router.api.tfserving import examples, models, tensors
from phalanx_router.errors import InvalidRequestError, UnknownModelError, UnknownVersionError
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.tensor_models.request import TensorRequest
from phalanx_router.tensor_models.tensor_model import TENSORS
from phalanx_router.tensor_models.version import TensorModelVersion

API_NAME = "tfserving"

# As in Navi. TF-Serving has NOT_FOUND for both, so a caller could not tell them apart.
_STATUSES = STATUS_OF_ERROR | {
    UnknownModelError: grpc.StatusCode.FAILED_PRECONDITION,
    UnknownVersionError: grpc.StatusCode.NOT_FOUND,
}
_CLASSIFY, _REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
_SIGNATURES = "signature_def"
_SIGNATURES_TYPE = "type.googleapis.com/tensorflow.serving.SignatureDefMap"

_Result = pb.MultiInferenceResponse.Result


class ServingServices:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        prediction = partial(method, statuses=_STATUSES)
        self.by_name: dict[str, Methods] = {
            "tensorflow.serving.PredictionService": {
                "Predict": prediction(self._predict, pb.PredictRequest),
                "Classify": prediction(self._classify, pb.ExamplesRequest),
                "Regress": prediction(self._regress, pb.ExamplesRequest),
                "MultiInference": prediction(self._multi_inference, pb.MultiInferenceRequest),
                "GetModelMetadata": prediction(self._metadata, pb.GetModelMetadataRequest),
            },
            # Scripts that wait for a model look for TF-Serving's NOT_FOUND.
            "tensorflow.serving.ModelService": {"GetModelStatus": method(self._status, pb.GetModelStatusRequest)},
        }

    async def _predict(self, message: pb.PredictRequest, context: Context) -> pb.PredictResponse:
        with tensor_request(API_NAME, context) as request:
            version = request.use(self._registry, *models.name_and_version(message.model_spec))
            _refuse_options(message)
            inputs = await aside_if_large(message.ByteSize(), tensors.decode, message.inputs, request.declare)
            outputs = await request.infer(inputs, distinct("output_filter", message.output_filter))
            return await aside_if_large(size_of(outputs), _prediction, version, outputs)

    async def _classify(self, message: pb.ExamplesRequest, context: Context) -> pb.ClassificationResponse:
        with tensor_request(API_NAME, context) as request:
            [result] = await self._run_examples(request, message.model_spec, message.input, [_CLASSIFY])
            return pb.ClassificationResponse(result=result.classification_result, model_spec=result.model_spec)

    async def _regress(self, message: pb.ExamplesRequest, context: Context) -> pb.RegressionResponse:
        with tensor_request(API_NAME, context) as request:
            [result] = await self._run_examples(request, message.model_spec, message.input, [_REGRESS])
            return pb.RegressionResponse(result=result.regression_result, model_spec=result.model_spec)

    async def _multi_inference(self, message: pb.MultiInferenceRequest, context: Context) -> pb.MultiInferenceResponse:
        with tensor_request(API_NAME, context) as request:
            methods = distinct("tasks", (task.method_name for task in message.tasks))
            if not methods or not {_CLASSIFY, _REGRESS}.issuperset(methods):
                raise InvalidRequestError("tasks", f"must have the method {_CLASSIFY}, or {_REGRESS}, or one of each")
            if len({models.name_and_version(task.model_spec) for task in message.tasks}) > 1:
                raise InvalidRequestError("tasks", "must all name the same model and version")
            results = await self._run_examples(request, message.tasks[0].model_spec, message.input, methods)
            return pb.MultiInferenceResponse(results=results)

    async def _metadata(self, message: pb.GetModelMetadataRequest, context: Context) -> pb.GetModelMetadataResponse:
        version = self._registry.find(TENSORS, *models.name_and_version(message.model_spec))
        if distinct("metadata_field", message.metadata_field) != [_SIGNATURES]:
            raise InvalidRequestError("metadata_field", f"must be {_SIGNATURES}")
        reply = pb.GetModelMetadataResponse(model_spec=models.spec_of(version, signature_name=""))
        reply.metadata[_SIGNATURES].type_url = _SIGNATURES_TYPE
        reply.metadata[_SIGNATURES].value = models.signatures(version).SerializeToString()
        return reply

    async def _status(self, message: pb.GetModelStatusRequest, context: Context) -> pb.GetModelStatusResponse:
        return models.status(self._registry, *models.name_and_version(message.model_spec))

    async def _run_examples(
        self, request: TensorRequest, spec: pb.ModelSpec, given: pb.Input, methods: Sequence[str]
    ) -> list[_Result]:
        """The model runs once, whatever the methods."""
        version = request.use(self._registry, *models.name_and_version(spec))
        listed = given.example_list if given.HasField("example_list") else given.example_list_with_context
        examples.check_count(len(listed.examples))
        outputs = await request.infer(await aside_if_large(listed.ByteSize(), _inputs, request, listed))
        return await aside_if_large(size_of(outputs), _results, version, outputs, len(listed.examples), methods)


def _refuse_options(message: pb.PredictRequest) -> None:
    if message.predict_streamed_options:
        raise InvalidRequestError("predict_streamed_options", "is not supported")
    for field, _ in message.request_options.ListFields():
        raise InvalidRequestError(f"request_options.{field.name}", "is not supported")


def _prediction(version: TensorModelVersion, outputs: Arrays) -> pb.PredictResponse:
    reply = pb.PredictResponse(model_spec=models.spec_of(version))
    for name, array in outputs.items():
        tensors.encode(array, reply.outputs[name])
    return reply


def _inputs(request: TensorRequest, listed: pb.Input.Examples) -> dict[str, Array]:
    return examples.inputs_of(request, [_features(example) for example in listed.examples], _features(listed.context))


def _features(example: pb.Example) -> examples.Features:
    features = example.features.feature.items()
    return {name: getattr(each, each.WhichOneof("kind") or "float_list").value for name, each in features}


def _results(version: TensorModelVersion, outputs: Arrays, count: int, methods: Sequence[str]) -> list[_Result]:
    results = [_Result(model_spec=models.spec_of(version)) for _ in methods]
    for result, name in zip(results, methods, strict=True):
        if name == _REGRESS:
            for value in examples.regressed(outputs, count).tolist():
                result.regression_result.regressions.add(value=value)
            continue
        for pairs in examples.classified(outputs, count, version.config.labels):
            classes = result.classification_result.classifications.add().classes
            for label, score in pairs:
                classes.add(label=label, score=score)
    return results
