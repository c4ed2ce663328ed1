"""The protocol's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import grpc

from phalanx.internal import kserve_pb2 as pb
from phalanx_router.api.grpc_exchange import (
    Context,
    Methods,
    errors_as_statuses,
    headers_of,
    method,
    open_call,
    stall_as_error,
    write,
)
from phalanx_router.api.kserve import metadata, text
from phalanx_router.api.kserve.tensors import DATATYPES, Sent, Tensor, quoted, refuse_parameters
from phalanx_router.api.openai.bodies import MAX_FIELDS
from phalanx_router.call import Call
from phalanx_router.errors import CallerLeftError, InvalidRequestError, RequestError
from phalanx_router.registry import ONLY_VERSION, Registry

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
            model, _ = metadata.find(self._registry, request.name, request.version)
        except RequestError:
            return pb.ProbeResponse(is_good=False)
        return pb.ProbeResponse(is_good=await model.is_ready())

    async def _model_metadata(self, request: pb.ModelRequest, context: Context) -> pb.ModelMetadataResponse:
        async with errors_as_statuses(context):
            metadata.find(self._registry, request.name, request.version)
            return pb.ModelMetadataResponse(**metadata.of_model(request.name, text.SIGNATURE))

    async def _model_config(self, request: pb.ModelRequest, context: Context) -> pb.ModelConfigResponse:
        async with errors_as_statuses(context):
            metadata.find(self._registry, request.name, request.version)
            return pb.ModelConfigResponse(config=metadata.configuration(request.name, text.SIGNATURE))

    async def _infer(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        async with open_call("kserve", context) as call:
            generation = await self._submit(call, request, may_stream=False)
            return _response(request, await generation.whole())

    async def _stream(self, requests: AsyncIterator[pb.ModelInferRequest], context: Context) -> None:
        """Requests run side by side. Reading pauses while too many are unanswered, or their replies could pile up."""
        stream, room = _Stream(context), asyncio.Semaphore(self._max_requests_per_stream)
        async with errors_as_statuses(context):
            try:
                async with asyncio.TaskGroup() as answers:
                    async for request in requests:
                        await room.acquire()
                        answers.create_task(self._answer(request, stream)).add_done_callback(lambda _: room.release())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _answer(self, request: pb.ModelInferRequest, stream: "_Stream") -> None:
        wants_empty_final = request.parameters.get(_WANTS_EMPTY_FINAL, pb.Parameter()).bool_param
        has_begun = False

        async def send(tensors: list[Tensor]) -> None:
            nonlocal has_begun
            has_begun = True
            await stream.send(_response(request, tensors), is_final=call.is_drained and not wants_empty_final)

        async def keep_alive() -> None:
            if has_begun:  # benchmarks take the first response for the first token
                await send(generation.tensors([]))

        try:
            with stall_as_error(Call("kserve", stream.headers)) as call:
                generation = await self._submit(call, request, may_stream=True)
                await generation.stream(send, keep_alive)
        except CallerLeftError:
            raise  # the stream's other requests have the same reader
        except RequestError as error:
            await stream.send(_response(request, []), is_final=True, error=str(error))
        else:
            if wants_empty_final:
                await stream.send(_response(request, []), is_final=True)

    async def _submit(self, call: Call, request: pb.ModelInferRequest, may_stream: bool) -> text.Generation:
        model, adapter = metadata.find(self._registry, request.model_name, request.model_version)
        inputs = text.SIGNATURE.read(_inputs(request))
        outputs = text.SIGNATURE.check_outputs(_output_names(request))
        asked = text.read(text.values_of(inputs), _parameters(request), may_stream)
        generation = text.Generation(call, asked, outputs)
        await generation.submit(model, adapter)
        return generation


class _Stream:
    """The writing side of one ModelStreamInfer call. gRPC allows it one write at a time."""

    def __init__(self, context: Context) -> None:
        self.headers = headers_of(context)
        self._context, self._turn = context, asyncio.Lock()

    async def send(self, response: pb.ModelInferResponse, is_final: bool, error: str = "") -> None:
        response.parameters[_IS_FINAL].bool_param = is_final
        async with self._turn:
            await write(self._context, pb.ModelStreamInferResponse(error_message=error, infer_response=response))


def _inputs(request: pb.ModelInferRequest) -> Iterator[Sent]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidRequestError("raw_input_contents", f"has {len(raw)} entries for {len(request.inputs)} inputs")
    for index, tensor in enumerate(request.inputs):
        refuse_parameters(tensor.name, tensor.parameters)
        if raw and tensor.contents.ListFields():
            raise InvalidRequestError(quoted(tensor.name), "cannot have `contents` beside `raw_input_contents`")
        datatype = DATATYPES.get(tensor.datatype)
        typed = getattr(tensor.contents, datatype.contents_field) if datatype else ()
        yield Sent(tensor.name, tensor.datatype, tensor.shape, memoryview(raw[index]) if raw else typed)


def _output_names(request: pb.ModelInferRequest) -> Iterator[str]:
    for output in request.outputs:
        refuse_parameters(output.name, output.parameters)
        yield output.name


def _parameters(request: pb.ModelInferRequest) -> dict[str, Any]:
    if len(request.parameters) > MAX_FIELDS:
        raise InvalidRequestError("parameters", f"has more than {MAX_FIELDS} entries")
    given = ((name, parameter) for name, parameter in request.parameters.items() if name != _WANTS_EMPTY_FINAL)
    return {name: value for name, parameter in given for _, value in parameter.ListFields()}


def _response(request: pb.ModelInferRequest, tensors: Sequence[Tensor]) -> pb.ModelInferResponse:
    """Always raw, since tritonclient cannot read typed contents."""
    return pb.ModelInferResponse(
        model_name=request.model_name,
        model_version=ONLY_VERSION,
        id=request.id,
        outputs=[pb.Tensor(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape) for tensor in tensors],
        raw_output_contents=[tensor.raw() for tensor in tensors],
    )
