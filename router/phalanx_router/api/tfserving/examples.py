"""Classifying and regressing: examples become the rows of the inputs, and outputs become scores."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from phalanx.internal.tensors import FREE, NAME_OF_DTYPE, Array, Arrays, TensorSpec
from phalanx_router.api.tfserving import values
from phalanx_router.errors import InvalidRequestError
from phalanx_router.tensor_models.request import TensorRequest

Features = Mapping[str, Sequence[Any]]

MAX_EXAMPLES = 1 << 16


def check_count(count: int) -> None:
    if not 0 < count <= MAX_EXAMPLES:
        raise InvalidRequestError("examples", f"must number from 1 to {MAX_EXAMPLES}")


def inputs_of(request: TensorRequest, examples: Sequence[Features], context: Features) -> dict[str, Array]:
    names = examples[0].keys()
    for index, example in enumerate(examples):
        if example.keys() != names:
            raise InvalidRequestError(f"examples.{index}", "must have the same features as the first")
    inputs = {}
    for name in chain(names, context):
        spec = request.version.signature.input(name)
        if name in inputs:
            raise InvalidRequestError(name, "must be in the context or in the examples, but not in both")
        rows = [example[name] for example in examples] if name in names else [context[name]]
        if len(lengths := set(map(len, rows))) > 1:
            raise InvalidRequestError(name, f"has from {min(lengths)} to {max(lengths)} values, but needs one length")
        flat, shape = list(chain.from_iterable(rows)), (len(examples), *_row_shape(spec, lengths.pop()))
        dtype = values.dtype_of(spec, flat)
        request.declare(name, dtype, shape)
        if dtype.kind == "b":  # an example has no such kind
            flat = [bool(value) if type(value) is int and value in (0, 1) else value for value in flat]
        inputs[name] = np.broadcast_to(values.array_of(name, dtype, flat).reshape(len(rows), *shape[1:]), shape)
    return inputs


def classified(outputs: Arrays, count: int, labels: Sequence[str] | None) -> Iterator[Iterator[tuple[str, float]]]:
    """Each example's labels and scores, in the model's order."""
    name, scores = _scores(outputs, "scores", count)
    if scores.ndim > 2:
        raise _misfit(f"`{name}` has the shape {list(scores.shape)}, where classifying needs [examples, classes]")
    scores = scores[:, None] if scores.ndim == 1 else scores
    if (classes := outputs.get("classes")) is not None and classes.dtype.kind in "Oiu":
        if classes.shape not in (scores.shape, outputs[name].shape):
            raise _misfit(f"`classes` must have a string or an integer for each score in `{name}`")
        label_rows = ([_label(each, labels) for each in row.tolist()] for row in classes.reshape(scores.shape))
        return (zip(names, row.tolist(), strict=True) for names, row in zip(label_rows, scores, strict=True))
    if labels is not None and len(labels) != scores.shape[1]:
        raise _misfit(f"its config has {len(labels)} `labels`, but `{name}` has {scores.shape[1]} scores")
    names = labels or [str(index) for index in range(scores.shape[1])]
    return (zip(names, row.tolist(), strict=True) for row in scores)


def regressed(outputs: Arrays, count: int) -> Array:
    name, scores = _scores(outputs, "outputs", count)
    if scores.size != count:
        raise _misfit(f"`{name}` has the shape {list(scores.shape)}, where regressing needs one value per example")
    return scores.ravel()


def _row_shape(spec: TensorSpec, length: int) -> tuple[int, ...]:
    """A feature is flat, so its length can settle one free axis."""
    if spec.shape is None:
        return (length,)
    if not spec.shape or spec.shape[1:].count(FREE) > 1:
        raise _misfit(f"`{spec.name}` has the shape {list(spec.shape)}, which examples cannot fill; use Predict")
    shape = spec.shape[1:]
    fixed = prod([size for size in shape if size != FREE])
    shape = tuple(length // max(fixed, 1) if size == FREE else size for size in shape)
    if prod(shape) != length:
        expected = f"a multiple of {fixed}" if FREE in spec.shape[1:] else fixed
        raise InvalidRequestError(spec.name, f"must have {expected} values in an example, not {length}")
    return shape


def _scores(outputs: Arrays, preferred: str, count: int) -> tuple[str, Array]:
    floats = [name for name, array in outputs.items() if array.dtype.kind == "f"]
    if preferred not in floats and len(floats) != 1:
        found = ", ".join(f"{name} ({NAME_OF_DTYPE[array.dtype]})" for name, array in outputs.items())
        raise _misfit(f"it needs just one output of floats, or one named `{preferred}`, but has {found}")
    name = preferred if preferred in floats else floats[0]
    if outputs[name].shape[:1] != (count,):
        raise _misfit(f"`{name}` has the shape {list(outputs[name].shape)}, and not a row for each example")
    return name, outputs[name]


def _label(given: bytes | int, labels: Sequence[str] | None) -> str:
    if isinstance(given, bytes):
        return given.decode(errors="backslashreplace")
    return labels[given] if labels and 0 <= given < len(labels) else str(given)


def _misfit(problem: str) -> InvalidRequestError:
    return InvalidRequestError("model_spec", f"names a model that does not fit this method: {problem}")
