"""TF-Serving's REST bodies, to and from arrays."""

from typing import Annotated, Any

from pydantic import Field

from phalanx.internal.tensors import Array, Arrays
from phalanx_router.api.common import tensors
from phalanx_router.api.common.fields import Fields
from phalanx_router.api.tfserving import examples, values
from phalanx_router.errors import InvalidRequestError
from phalanx_router.tensor_models.request import TensorRequest


class PredictBody(Fields):
    signature_name: str = ""
    instances: list[Any] | None = Field(
        default=None,
        description="Rows: each the value of the only input, or an object of inputs.",
        examples=[[[1.0, 2.0, 3.0]]],
    )
    inputs: Any = Field(default=None, description="Instead, columns: the only input, or an object of inputs.")

    def arrays(self, request: TensorRequest) -> dict[str, Array]:
        arrays = {}
        for name, column in self._columns(request).items():
            spec = request.version.signature.input(name)
            shape, flat = tensors.flattened(name, column)
            dtype = values.dtype_of(spec, flat)
            request.declare(name, dtype, shape)
            arrays[name] = values.array_of(name, dtype, flat).reshape(shape)
        return arrays

    def reply(self, request: TensorRequest, outputs: Arrays) -> dict[str, Any]:
        columns = {name: values.to_json(name, array) for name, array in outputs.items()}
        if self.instances is None:
            return {"outputs": columns if len(columns) != 1 else columns.popitem()[1]}
        if len(firsts := {array.shape[:1] for array in outputs.values()}) != 1 or () in firsts:
            raise InvalidRequestError("instances", "needs outputs that share their first axis; use `inputs`")
        if len(columns) == 1:
            return {"predictions": columns.popitem()[1]}
        return {"predictions": (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))}

    def _columns(self, request: TensorRequest) -> dict[str, Any]:
        if (self.instances is None) == (self.inputs is None):
            raise InvalidRequestError("body", "must have either `instances` or `inputs`")
        if self.instances is None:
            return self.inputs if _is_named(self.inputs) else {_only_input(request, "inputs"): self.inputs}
        if not self.instances:
            raise InvalidRequestError("instances", "must not be empty")
        if not _is_named(first := self.instances[0]):
            return {_only_input(request, "instances"): self.instances}
        for index, row in enumerate(self.instances):
            if type(row) is not dict or row.keys() != first.keys():
                raise InvalidRequestError(f"instances.{index}", "must be an object with the same keys as the first")
        return {name: [row[name] for row in self.instances] for name in first}


class ExamplesBody(Fields):
    signature_name: str = ""
    context: dict[str, Any] = Field(default={}, description="Features that every example has.")
    examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(
        description="Each feature is a value or a flat list, named after an input.",
        examples=[[{"x": [1.0, 2.0, 3.0]}]],
    )

    def arrays(self, request: TensorRequest) -> dict[str, Array]:
        examples.check_count(len(self.examples))
        return examples.inputs_of(request, [_features(example) for example in self.examples], _features(self.context))


class ClassifyBody(ExamplesBody):
    def reply(self, request: TensorRequest, outputs: Arrays) -> dict[str, Any]:
        rows = examples.classified(outputs, len(self.examples), request.version.config.labels)
        return {"results": (list(row) for row in rows)}


class RegressBody(ExamplesBody):
    def reply(self, request: TensorRequest, outputs: Arrays) -> dict[str, Any]:
        return {"results": tensors.nested(examples.regressed(outputs, len(self.examples)))}


def _is_named(value: Any) -> bool:
    return type(value) is dict and not values.is_base64(value)


def _only_input(request: TensorRequest, field: str) -> str:
    specs = request.version.signature.inputs
    names = [name for name, spec in specs.items() if not spec.optional] or list(specs)
    if len(names) != 1:
        raise InvalidRequestError(field, f"must name its values, since the model's inputs are {', '.join(specs)}")
    return names[0]


def _features(example: dict[str, Any]) -> examples.Features:
    return {name: value if type(value) is list else [value] for name, value in example.items()}
