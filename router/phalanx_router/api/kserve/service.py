"""The protocol's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc

from phalanx.internal import kserve_pb2 as pb
from phalanx.internal.tensors import Arrays
from phalanx_router.api.common.grpc import Context, Methods, method, tensor_call, text_call, write
from phalanx_router.api.common.tensors import aside_if_large, distinct, size_of
from phalanx_router.api.kserve import metadata, text
from phalanx_router.api.kserve.parameters import apply_parameters
from phalanx_router.api.kserve.tensors import DATATYPES, Sent, decode, described, refuse_parameters, to_raw
from phalanx_router.api.openai.bodies import MAX_FIELDS
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.errors import CallerLeftError, InvalidRequestError, RequestError, quoted
from phalanx_router.lifecycle.registry import ONLY_VERSION, Registry

_IS_FINAL = "triton_final_response"
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"


class InferenceService:
    def __init__(self, registry: Registry, max_requests_per_stream: int) -> None:
        self._registry, self._max_requests_per_stream = registry, max_requests_per_stream
        self.methods: Methods = {
            "ServerLive": method(self._server_live, pb.ServerRequest),
            "ServerReady": method(self._server_ready, pb.ServerRequest),
            "ServerMetadata": method(self._server_metadata, pb.ServerRequest),
            "ModelReady": method(self._model_ready, pb.ModelRequest),
            "ModelMetadata": method(self._model_metadata, pb.ModelRequest),
            "ModelConfig": method(self._model_config, pb.ModelRequest),
            "ModelInfer": method(self._infer, pb.ModelInferRequest),
            "ModelStreamInfer": method(self._stream, pb.ModelInferRequest, grpc.stream_stream_rpc_method_handler),
        }

    async def _server_live(self, request: pb.ServerRequest, context: Context) -> pb.ProbeResponse:
        return pb.ProbeResponse(is_good=True)

    async def _server_ready(self, request: pb.ServerRequest, context: Context) -> pb.ProbeResponse:
        return pb.ProbeResponse(is_good=await self._registry.is_ready())

    async def _server_metadata(self, request: pb.ServerRequest, context: Context) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(**metadata.SERVER)

    async def _model_ready(self, request: pb.ModelRequest, context: Context) -> pb.ProbeResponse:
        try:
            return pb.ProbeResponse(is_good=await metadata.is_ready(self._registry, request.name, request.version))
        except RequestError:
            return pb.ProbeResponse(is_good=False)

    async def _model_metadata(self, request: pb.ModelRequest, context: Context) -> pb.ModelMetadataResponse:
        return pb.ModelMetadataResponse(**metadata.of_model(self._registry, request.name, request.version))

    async def _model_config(self, request: pb.ModelRequest, context: Context) -> pb.ModelConfigResponse:
        return pb.ModelConfigResponse(config=metadata.configuration(self._registry, request.name, request.version))

    async def _infer(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        if request.model_name in self._registry.tensors:
            return await self._infer_tensors(request, context)
        with text_call("kserve", context) as call:
            generation = await self._submit(call, request, may_stream=False)
            return _response(request, await generation.whole())

    async def _infer_tensors(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        with tensor_call("kserve", context) as call:
            version = call.use(self._registry.tensors, request.model_name, request.model_version)
            apply_parameters(call, _parameters(request))
            inputs = await aside_if_large(request.ByteSize(), decode, _inputs(request), call.declare)
            outputs = await call.infer(inputs, distinct("outputs", _output_names(request)))
            return await aside_if_large(size_of(outputs), _response, request, outputs, str(version.number))

    async def _stream(self, requests: AsyncIterator[pb.ModelInferRequest], context: Context) -> None:
        """Requests run side by side. Reading pauses while too many are unanswered, or their replies could pile up."""
        stream, room = _Stream(context), asyncio.Semaphore(self._max_requests_per_stream)
        last_of_tensors: asyncio.Task[None] | None = None
        try:
            async with asyncio.TaskGroup() as answers:
                async for request in requests:
                    await room.acquire()
                    if request.model_name in self._registry.tensors:
                        task = answers.create_task(self._answer_tensors(request, stream, last_of_tensors))
                        last_of_tensors = task
                    else:
                        task = answers.create_task(self._answer_text(request, stream))
                    task.add_done_callback(lambda _: room.release())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer_tensors(
        self, request: pb.ModelInferRequest, stream: "_Stream", earlier: asyncio.Task[None] | None
    ) -> None:
        """Responses keep the order of their requests, on which clients that send no ids rely."""
        try:
            response, problem = await self._infer_tensors(request, stream.context), ""
        except RequestError as error:
            response, problem = _response(request, {}, request.model_version), str(error)
        if earlier is not None:
            await earlier
        await stream.send(response, is_final=True, error=problem)

    async def _answer_text(self, request: pb.ModelInferRequest, stream: "_Stream") -> None:
        wants_empty_final = request.parameters.get(_WANTS_EMPTY_FINAL, pb.Parameter()).bool_param
        has_begun = False

        async def send(tensors: Arrays) -> None:
            nonlocal has_begun
            has_begun = True
            await stream.send(_response(request, tensors), is_final=call.is_drained and not wants_empty_final)

        async def keep_alive() -> None:
            if has_begun:  # benchmarks take the first response for the first token
                await send(generation.tensors([]))

        try:
            with text_call("kserve", stream.context) as call:
                generation = await self._submit(call, request, may_stream=True)
                await generation.stream(send, keep_alive)
        except CallerLeftError:
            raise  # the stream's other requests have the same reader
        except RequestError as error:
            await stream.send(_response(request, {}), is_final=True, error=str(error))
        else:
            if wants_empty_final:
                await stream.send(_response(request, {}), is_final=True)

    async def _submit(
        self, call: GenerationRequest, request: pb.ModelInferRequest, may_stream: bool
    ) -> text.Generation:
        model, adapter = metadata.find(self._registry, request.model_name, request.model_version)
        asked = text.read(text.values_of(_inputs(request)), _parameters(request), may_stream)
        generation = text.Generation(call, asked, distinct("outputs", _output_names(request)))
        await generation.submit(model, adapter)
        return generation


class _Stream:
    """The writing side of one ModelStreamInfer call. gRPC allows it one write at a time."""

    def __init__(self, context: Context) -> None:
        self.context, self._turn = context, asyncio.Lock()

    async def send(self, response: pb.ModelInferResponse, is_final: bool, error: str = "") -> None:
        response.parameters[_IS_FINAL].bool_param = is_final
        async with self._turn:
            await write(self.context, pb.ModelStreamInferResponse(error_message=error, infer_response=response))


def _inputs(request: pb.ModelInferRequest) -> Iterator[Sent]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidRequestError("raw_input_contents", f"has {len(raw)} entries for {len(request.inputs)} inputs")
    for index, tensor in enumerate(request.inputs):
        refuse_parameters(tensor.name, tensor.parameters)
        typed = tensor.contents.ListFields()
        if raw and typed:
            raise InvalidRequestError(quoted(tensor.name), "cannot have `contents` beside `raw_input_contents`")
        datatype = DATATYPES.get(tensor.datatype)
        if datatype and any(field.name != datatype.contents_field for field, _ in typed):
            place = datatype.contents_field or "raw_input_contents"
            raise InvalidRequestError(quoted(tensor.name), f"must have its {tensor.datatype} values in `{place}`")
        contents = memoryview(raw[index]) if raw else typed[0][1] if typed else ()
        yield Sent(tensor.name, tensor.datatype, tensor.shape, contents)


def _output_names(request: pb.ModelInferRequest) -> Iterator[str]:
    for output in request.outputs:
        refuse_parameters(output.name, output.parameters)
        yield output.name


def _parameters(request: pb.ModelInferRequest) -> dict[str, Any]:
    if len(request.parameters) > MAX_FIELDS:
        raise InvalidRequestError("parameters", f"has more than {MAX_FIELDS} entries")
    given = ((name, parameter) for name, parameter in request.parameters.items() if name != _WANTS_EMPTY_FINAL)
    return {name: value for name, parameter in given for _, value in parameter.ListFields()}


def _response(request: pb.ModelInferRequest, arrays: Arrays, version: str = ONLY_VERSION) -> pb.ModelInferResponse:
    """Always raw, since tritonclient cannot read typed contents."""
    return pb.ModelInferResponse(
        model_name=request.model_name,
        model_version=version,
        id=request.id,
        outputs=[described(name, array) for name, array in arrays.items()],
        raw_output_contents=[to_raw(array) for array in arrays.values()],
    )
