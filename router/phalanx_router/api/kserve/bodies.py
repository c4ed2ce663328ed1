"""The HTTP bodies that carry tensors: JSON, perhaps followed by raw bytes, and perhaps compressed."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import pydantic_core
from fastapi import Response
from pydantic import Field

from phalanx_router.api.exchange import parse, too_large
from phalanx_router.api.kserve.tensors import Sent, Tensor, quoted
from phalanx_router.api.openai.bodies import Fields
from phalanx_router.errors import InvalidRequestError

_JSON_LENGTH = "inference-header-content-length"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FASTEST = 1
_COMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_Few = Field(max_length=1024, fail_fast=True)
_EXAMPLE = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["The capital of France is"]}


class InputParameters(Fields):
    binary_data_size: int | None = Field(default=None, ge=0, description="The data is so many bytes after the JSON.")


class InferInput(Fields):
    name: str
    datatype: str
    shape: Annotated[list[int], _Few]
    data: list[Any] | None = None
    parameters: InputParameters = InputParameters()


class OutputParameters(Fields):
    binary_data: bool | None = None


class InferOutput(Fields):
    name: str
    parameters: OutputParameters = OutputParameters()


class InferBody(Fields):
    id: str = ""
    model_name: str = Field(default="", description="Some clients repeat it here. The one in the path counts.")
    inputs: Annotated[list[InferInput], _Few] = Field(examples=[[_EXAMPLE]])
    outputs: Annotated[list[InferOutput], _Few] = Field(default=[])
    parameters: dict[str, Any] = Field(default={}, description="`binary_data_output`, and the model's own.")


def decompressed(body: bytes, headers: Mapping[str, str], limit: int) -> bytes:
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in _COMPRESSORS:
        raise InvalidRequestError("Content-Encoding", "must be gzip or deflate")
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = decompressor.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequestError("body", f"is not valid {encoding}: {error}") from None
    if len(body) > limit:
        raise too_large(limit)
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidRequestError("body", f"must be one whole {encoding} stream")
    return body


class Inference:
    """One request to `infer`, and the form that it wants its reply in."""

    def __init__(self, content: bytes, headers: Mapping[str, str]) -> None:
        length = headers.get(_JSON_LENGTH, str(len(content)))
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(content)):
            raise InvalidRequestError("Inference-Header-Content-Length", f"must be from 0 to {len(content)}")
        self.body = parse(InferBody, content[: int(length)])
        self.parameters = dict(self.body.parameters)
        self._binary = memoryview(content)[int(length) :]
        self._is_binary_by_default = self.parameters.pop("binary_data_output", False)
        if not isinstance(self._is_binary_by_default, bool):
            raise InvalidRequestError("binary_data_output", "must be true or false")
        self._accepted = [name.strip() for name in headers.get("accept-encoding", "").lower().split(",")]

    def inputs(self) -> Iterator[Sent]:
        declared = sum(each.parameters.binary_data_size or 0 for each in self.body.inputs)
        if declared != len(self._binary):
            problem = f"of the inputs must add up to the {len(self._binary)} bytes that follow the JSON"
            raise InvalidRequestError("binary_data_size", problem)
        rest = self._binary
        for each in self.body.inputs:
            size = each.parameters.binary_data_size
            if (size is None) == (each.data is None):
                raise InvalidRequestError(quoted(each.name), "must have either `data` or `binary_data_size`")
            yield Sent(each.name, each.datatype, each.shape, rest[:size] if each.data is None else each.data)
            rest = rest[size or 0 :]

    def response(self, head: Mapping[str, str], tensors: Sequence[Tensor]) -> Response:
        wishes = {output.name: output.parameters.binary_data for output in self.body.outputs}
        outputs, blobs = [], []
        for tensor in tensors:
            output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            wish = wishes.get(tensor.name)
            if self._is_binary_by_default if wish is None else wish:
                blobs.append(tensor.raw())
                output["parameters"] = {"binary_data_size": len(blobs[-1])}
            else:
                output["data"] = tensor.values
            outputs.append(output)
        described = pydantic_core.to_json({**head, "outputs": outputs})
        content, headers = b"".join([described, *blobs]), {_JSON_LENGTH: str(len(described))} if blobs else {}
        if encoding := next((name for name in _COMPRESSORS if name in self._accepted), None):
            content, headers["content-encoding"] = _COMPRESSORS[encoding](content, _FASTEST), encoding
        return Response(content, 200, headers, "application/octet-stream" if blobs else "application/json")
