"""The gRPC server of a tensor model's worker: load, warm up, and only then listen."""

import gc
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from phalanx.internal import tensor_worker_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.protocol import CHANNEL_OPTIONS, socket_address
from phalanx.internal.tensor_options import TensorWorkerOptions
from phalanx.internal.tensor_worker_pb2_grpc import TensorWorkerServicer, add_TensorWorkerServicer_to_server
from phalanx.internal.tensors import FORMAT_OF_FILE, NAME_OF_DTYPE, Arrays, decode, encode
from phalanx_shard.platform.resources import Resources
from phalanx_shard.tensor_worker.pooling import Pooled
from phalanx_shard.tensor_worker.runtime import Configured, Runtime
from phalanx_shard.tensor_worker.warm_up import describe, prepare

_MAX_RESULT_BYTES = 1 << 30  # protobuf's limit is twice that


def serve(options: TensorWorkerOptions, socket_path: Path) -> None:
    """Runs until the process is killed."""
    # By default torch's threads spin for milliseconds after a batch, on cores that the router or another model needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # One thread does everything, so that the pools which a library keeps per thread are warm.
    thread = ThreadPoolExecutor(1, thread_name_prefix="model")
    service = thread.submit(TensorWorkerService, options).result()
    gc.freeze()
    server = listen(service, thread, socket_path)
    try:
        service.ended.result()
    finally:
        server.stop(0)


def listen(service: "TensorWorkerService", thread: ThreadPoolExecutor, socket_path: Path) -> grpc.Server:
    server = grpc.server(thread, options=CHANNEL_OPTIONS)
    add_TensorWorkerServicer_to_server(service, server)
    server.add_insecure_port(socket_address(socket_path))
    server.start()
    return server


def load(options: TensorWorkerOptions) -> Runtime:
    model_file, num_threads = options.model_file, Resources().cores(0, 1, options.threads).count
    try:
        model = _runtime_of(FORMAT_OF_FILE[model_file.name])(model_file, options.device, num_threads)
    except FatalError:
        raise
    except Exception as error:
        raise FatalError(f"cannot load {model_file.name}: {describe(error)}") from error
    model = Configured(model, options.inputs, options.outputs)
    if pooling := options.pooling:
        return Pooled(model, pooling.pooling, pooling.output, pooling.max_tokens)
    return model


def _runtime_of(model_format: str) -> Any:
    if model_format == "onnx":
        from phalanx_shard.tensor_worker.onnx_model import OnnxModel

        return OnnxModel
    from phalanx_shard.tensor_worker.torch_models import ExportedModel, ScriptedModel

    return ExportedModel if model_format == "pt2" else ScriptedModel


class TensorWorkerService(TensorWorkerServicer):
    def __init__(self, options: TensorWorkerOptions) -> None:
        self.ended: Future[None] = Future()
        self.model = model = load(options)
        max_rows = prepare(model, options.max_batch_size, options.warm_up, options.independent_rows)
        self._description = pb.Description(
            inputs=[spec.encoded() for spec in model.inputs],
            outputs=[spec.encoded() for spec in model.outputs],
            max_batch_rows=max_rows,
            device=options.device,
        )

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.Description:
        return self._description

    def Run(self, batches: Iterator[pb.Batch], context: grpc.ServicerContext) -> Iterator[pb.Result]:
        for batch in batches:
            inputs, began = decode(batch.inputs), time.perf_counter()
            try:
                outputs = self.model.run(inputs, batch.outputs)
                seconds = time.perf_counter() - began
                _check_sendable(outputs)
                result = pb.Result(outputs=encode(outputs), seconds=seconds)
            except FatalError as error:
                self.ended.set_exception(error)
                return
            except Exception as error:
                result = pb.Result(error=describe(error), is_out_of_memory=isinstance(error, MemoryError))
            yield result


def _check_sendable(outputs: Arrays) -> None:
    if sum(array.nbytes for array in outputs.values()) > _MAX_RESULT_BYTES:
        raise ValueError(f"its outputs are larger than {_MAX_RESULT_BYTES} bytes")
    for name, array in outputs.items():
        if array.dtype not in NAME_OF_DTYPE:
            raise ValueError(f"`{name}` is of type {array.dtype}, which cannot be served")
