"""KServe v2's HTTP inference bodies: JSON, perhaps followed by binary tensor data."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import pydantic_core
from fastapi import Response
from pydantic import Field

from phalanx.internal.tensors import Arrays
from phalanx_router.api.common.compression import compressed_response
from phalanx_router.api.common.fields import Fields
from phalanx_router.api.common.http import parse
from phalanx_router.api.common.tensors import MAX_NAMES, distinct
from phalanx_router.api.kserve.parameters import content_type_of, without_content_type
from phalanx_router.api.kserve.tensors import Sent, described, to_json, to_raw
from phalanx_router.errors import InvalidRequestError, quoted

_JSON_LENGTH = "inference-header-content-length"
_Few = Field(max_length=MAX_NAMES, fail_fast=True)
_EXAMPLE = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["The capital of France is"]}


class TensorParameters(Fields):
    content_type: str | None = Field(default=None, description="np or str. Neither changes a value.")


class InputParameters(TensorParameters):
    binary_data_size: int | None = Field(default=None, ge=0, description="The data is so many bytes after the JSON.")


class InferInput(Fields):
    name: str
    datatype: str
    shape: Annotated[list[int], _Few]
    data: list[Any] | None = None
    parameters: InputParameters = InputParameters()


class OutputParameters(TensorParameters):
    binary_data: bool | None = None


class InferOutput(Fields):
    name: str
    parameters: OutputParameters = OutputParameters()


class InferBody(Fields):
    id: str = ""
    model_name: str = Field(default="", description="Some clients repeat it here. The one in the path counts.")
    inputs: Annotated[list[InferInput], _Few] = Field(examples=[[_EXAMPLE]])
    outputs: Annotated[list[InferOutput], _Few] = Field(default=[])
    parameters: dict[str, Any] = Field(
        default={}, description="`binary_data_output`, `content_type`, and the model's own."
    )


class Inference:
    """One request to `infer`, and the form that it wants its reply in."""

    def __init__(self, content: bytes, headers: Mapping[str, str]) -> None:
        length = headers.get(_JSON_LENGTH, str(len(content)))
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(content)):
            raise InvalidRequestError("Inference-Header-Content-Length", f"must be from 0 to {len(content)}")
        self.body = parse(InferBody, content[: int(length)])
        self.parameters = without_content_type(self.body.parameters)
        self._binary = memoryview(content)[int(length) :]
        self._is_binary_by_default = self.parameters.pop("binary_data_output", False)
        if not isinstance(self._is_binary_by_default, bool):
            raise InvalidRequestError("binary_data_output", "must be true or false")
        self.output_names = distinct("outputs", (output.name for output in self.body.outputs))
        for output in self.body.outputs:
            content_type_of(output.name, output.parameters.content_type)
        self._headers = headers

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
            contents = rest[:size] if each.data is None else each.data
            content_type = content_type_of(each.name, each.parameters.content_type)
            yield Sent(each.name, each.datatype, each.shape, contents, content_type)
            rest = rest[size or 0 :]

    def response(self, head: Mapping[str, str], arrays: Arrays) -> Response:
        wishes = {output.name: output.parameters.binary_data for output in self.body.outputs}
        outputs, blobs = [], []
        for name, array in arrays.items():
            output, wish = described(name, array), wishes.get(name)
            if self._is_binary_by_default if wish is None else wish:
                blobs.append(to_raw(array))
                output["parameters"] = {"binary_data_size": len(blobs[-1])}
            else:
                output["data"] = to_json(name, array)
            outputs.append(output)
        json = pydantic_core.to_json({**head, "outputs": outputs})
        if not blobs:
            return compressed_response(self._headers, json, "application/json")
        length = {_JSON_LENGTH: str(len(json))}
        return compressed_response(self._headers, b"".join([json, *blobs]), "application/octet-stream", length)
