"""The interface of a loaded tensor model, whatever its format, and the renaming and narrowing that its config adds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from phalanx.internal.errors import FatalError
from phalanx.internal.tensor_options import InputOverride
from phalanx.internal.tensors import DTYPES, FREE, NAME_OF_DTYPE, Arrays, TensorSpec, ranges_of


class Runtime(ABC):
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]  # empty if only running the model tells
    example_shapes: Mapping[str, tuple[int, ...]] = {}  # of inputs, if the format records some that work

    @abstractmethod
    def run(self, inputs: Arrays, output_names: Collection[str] = ()) -> Arrays:
        """The named outputs, or all. May raise MemoryError, or FatalError if it can never run again."""


class Configured(Runtime):
    """A model under the names, and with the types and sizes, that its config gives."""

    def __init__(self, model: Runtime, inputs: Mapping[str, InputOverride], outputs: Mapping[str, str]) -> None:
        _check_known("inputs", inputs, model.inputs)
        if model.outputs:
            _check_known("outputs", outputs, model.outputs)
        self.inputs = [_narrowed(spec, inputs.get(spec.name, InputOverride())) for spec in model.inputs]
        self.outputs = [replace(spec, name=outputs.get(spec.name, spec.name)) for spec in model.outputs]
        _check_distinct("inputs", [spec.name for spec in self.inputs])
        _check_distinct("outputs", [spec.name for spec in self.outputs] or list(outputs.values()))
        self._model, self._output_names = model, outputs
        self._own_input_names = {ours.name: own.name for ours, own in zip(self.inputs, model.inputs, strict=True)}
        self._own_output_names = {ours: own for own, ours in outputs.items()}
        examples = model.example_shapes
        self.example_shapes = {ours: examples[own] for ours, own in self._own_input_names.items() if own in examples}

    def run(self, inputs: Arrays, output_names: Collection[str] = ()) -> Arrays:
        outputs = self._model.run(
            {self._own_input_names[name]: array for name, array in inputs.items()},
            [self._own_output_names.get(name, name) for name in output_names],
        )
        if not self._model.outputs and not output_names:
            _check_known("outputs", self._output_names, [TensorSpec(name) for name in outputs], ValueError)
        return {self._output_names.get(name, name): array for name, array in outputs.items()}


def _narrowed(spec: TensorSpec, override: InputOverride) -> TensorSpec:
    dtype, shape = override.dtype, override.shape
    key = f"config.yaml: 'inputs.{spec.name}"
    if dtype is not None:
        if spec.dtype is not None and spec.dtype != DTYPES[dtype]:
            raise FatalError(f"{key}.dtype' is {dtype}, but the model takes {NAME_OF_DTYPE[spec.dtype]}")
        spec = replace(spec, dtype=DTYPES[dtype])
    if shape is not None:
        own = ranges_of(shape) if spec.ranges is None else spec.ranges
        if len(own) != len(shape) or any(size != FREE and size not in own[axis] for axis, size in enumerate(shape)):
            raise FatalError(f"{key}.shape' is {list(shape)}, which the model's {list(spec.shape or ())} rules out")
        given = ranges_of(shape)
        spec = replace(spec, ranges=tuple((own if size == FREE else given)[axis] for axis, size in enumerate(shape)))
    return replace(spec, name=override.name or spec.name)


def _check_known(key: str, names: Collection[str], specs: Sequence[TensorSpec], error: type = FatalError) -> None:
    known = [spec.name for spec in specs]
    if unknown := [name for name in names if name not in known]:
        raise error(f"config.yaml: '{key}' has {unknown[0]!r}, but the model's {key} are {', '.join(known)}")


def _check_distinct(key: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FatalError(f"config.yaml: two {key} would be called {repeated[0]!r}")
