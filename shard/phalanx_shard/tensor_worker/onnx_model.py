"""Runs a tensor model's model.onnx with ONNX Runtime."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from phalanx.internal.errors import FatalError
from phalanx.internal.tensors import BYTES, DTYPES, FREE, Array, Arrays, TensorSpec, ranges_of
from phalanx_shard.tensor_worker.runtime import Runtime

logger = logging.getLogger(__name__)

_DTYPE_OF_TYPE = {f"tensor({name})": dtype for name, dtype in DTYPES.items()}
_DTYPE_OF_TYPE |= {"tensor(float)": DTYPES["float32"], "tensor(double)": DTYPES["float64"]}
_FATAL = 4  # as a log level. Errors are raised as well, and their log lines would quote requests.


class OnnxModel(Runtime):
    def __init__(self, path: Path, device: str, num_threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it would report to its makers
        try:
            import onnxruntime
        except ImportError as error:
            raise FatalError("model.onnx needs Phalanx's extra: `pip install '.[onnx]'`") from error
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = num_threads, _FATAL
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between batches
        provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
        if provider not in onnxruntime.get_available_providers():
            raise FatalError("this ONNX Runtime cannot use a GPU: install onnxruntime-gpu, or pass --device cpu")
        self._session = onnxruntime.InferenceSession(path, options, [provider], enable_fallback=False)
        if provider not in self._session.get_providers():
            raise FatalError("ONNX Runtime could not start on the GPU: check its CUDA libraries, or pass --device cpu")
        for each in self._session.get_inputs():
            if each.type not in _DTYPE_OF_TYPE:
                raise FatalError(f"the input {each.name} is a {each.type}, which cannot be served")
        for each in self._session.get_outputs():
            if each.type not in _DTYPE_OF_TYPE:
                logger.warning(f"leaving out the output {each.name}, which is a {each.type}")
        self.inputs = [_spec(each) for each in self._session.get_inputs()]
        self.outputs = [_spec(each) for each in self._session.get_outputs() if each.type in _DTYPE_OF_TYPE]
        if not self.outputs:
            raise FatalError("none of the model's outputs is a tensor that can be served")

    def run(self, inputs: Arrays, output_names: Collection[str] = ()) -> Arrays:
        names = list(output_names) or [spec.name for spec in self.outputs]
        try:
            outputs = self._session.run(names, {name: _strings(array, bytes.decode) for name, array in inputs.items()})
        except Exception as error:
            if "Failed to allocate memory" in str(error) or "bad_alloc" in str(error):
                raise MemoryError(str(error)) from error
            raise
        return {name: _strings(array, str.encode) for name, array in zip(names, outputs, strict=True)}


def _spec(argument: Any) -> TensorSpec:
    """ONNX Runtime shows a scalar and an unknown rank alike, so both take any shape here and it checks them."""
    shape = [size if isinstance(size, int) and size >= 0 else FREE for size in argument.shape]
    return TensorSpec(argument.name, _DTYPE_OF_TYPE[argument.type], ranges_of(shape) if shape else None)


def _strings(array: Array, convert: Any) -> Array:
    return np.array(list(map(convert, array.flat)), BYTES).reshape(array.shape) if array.dtype == BYTES else array
