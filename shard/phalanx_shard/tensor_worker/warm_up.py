"""Warms a tensor model up on dummy inputs, which also shows whether dynamic batching is safe for it.

Shapes do not show that: a softmax over the first axis gives a row for each row, but each depends on the others.
"""

import logging

import numpy as np

from phalanx.internal.errors import FatalError
from phalanx.internal.tensors import BYTES, FREE, Array, Arrays, TensorSpec
from phalanx_shard.tensor_worker.runtime import Runtime

logger = logging.getLogger(__name__)

_GUESSED_SIZE = 8
# As shares of an output's largest value. Another batch size may take other kernels, and other neighbours do not.
_TOLERANCE_ALONE, _TOLERANCE_AMONG_OTHERS = 2e-2, 1e-5


class _DummyInputs:
    def __init__(self, model: Runtime, has_only_zeros: bool) -> None:
        self._model, self._has_only_zeros = model, has_only_zeros
        self._random = np.random.default_rng(0)

    def inputs(self, rows: int | None = None) -> Arrays:
        return {spec.name: self._array(spec, rows) for spec in self._model.inputs}

    def _array(self, spec: TensorSpec, rows: int | None) -> Array:
        assert spec.ranges is not None and spec.dtype is not None
        guess = self._model.example_shapes.get(spec.name) or (1, *[_GUESSED_SIZE] * len(spec.ranges))
        shape = [min(max(size, sizes[0]), sizes[-1]) for size, sizes in zip(guess, spec.ranges, strict=False)]
        values = self._random.random(shape if rows is None else [rows, *shape[1:]])
        if spec.dtype == BYTES:
            return np.array([b"%d" % (1000 * value) for value in values.flat], BYTES).reshape(values.shape)
        if spec.dtype.kind == "f":
            return values.astype(spec.dtype)
        return np.asarray((values < 0.7) & (not self._has_only_zeros), spec.dtype)  # valid as ids and as masks


def prepare(model: Runtime, max_rows: int, is_warmed_up: bool, has_independent_rows: bool) -> int:
    """Returns the most rows that requests may be merged to, or 0. Raises FatalError if the model cannot run."""
    dummies, why_not = _warm_up(model) if is_warmed_up else (None, "warm_up is off")
    first_axes = [spec.ranges[0] if spec.ranges else range(1) for spec in model.inputs if spec.ranges is not None]
    least = max([1, *(sizes[0] for sizes in first_axes)])
    most = min([max_rows, *(sizes[-1] for sizes in first_axes)])
    if most < 2 * least:
        return 0
    if has_independent_rows:
        return most
    if dummies is not None:
        why_not = _try_merging(model, dummies, least, count=min(3, most // least))
    if why_not:
        logger.warning(f"requests will not be merged, since {why_not}; see `independent_rows`")
    return 0 if why_not else most


def _warm_up(model: Runtime) -> tuple[_DummyInputs | None, str]:
    """A source of dummy inputs that the model accepts, or why there is none."""
    if vague := [spec.name for spec in model.inputs if spec.dtype is None or spec.ranges is None]:
        return None, f"the model cannot be tried without a dtype and shape for `{vague[0]}` in config.yaml"
    for has_only_zeros in (False, True):
        dummies = _DummyInputs(model, has_only_zeros)
        try:
            outputs = model.run(dummies.inputs())
        except Exception as error:
            problem = describe(error)
        else:
            if not outputs:
                raise FatalError("the model returns no tensor")
            model.outputs = model.outputs or [TensorSpec(name, array.dtype) for name, array in outputs.items()]
            return dummies, ""
    if not model.example_shapes and any(FREE in (spec.shape or ())[1:] for spec in model.inputs):
        return None, f"the model failed on inputs of guessed sizes ({problem}), which config.yaml could give"
    raise FatalError(f"the model failed on invented inputs, which `warm_up: false` would skip: {problem}")


def _try_merging(model: Runtime, dummies: _DummyInputs, rows: int, count: int) -> str:
    """One request runs alone, and twice as the second of several. Returns what went wrong, if anything."""
    request = dummies.inputs(rows)
    try:
        alone, results = model.run(request), []
        for _ in range(2):
            requests = [request if index == 1 else dummies.inputs(rows) for index in range(count)]
            results.append(model.run({name: np.concatenate([each[name] for each in requests]) for name in request}))
    except Exception as error:
        return f"the model failed on a batch ({describe(error)})"
    for name, own in alone.items():
        shapes = {own.shape[:1]}, {each[name].shape for each in results if name in each}
        if shapes != ({(rows,)}, {(rows * count, *own.shape[1:])}):
            return f"`{name}` has no row for each input row"
        first, second = (each[name][rows : 2 * rows] for each in results)
        if not (_agree(first, second, _TOLERANCE_AMONG_OTHERS) and _agree(own, first, _TOLERANCE_ALONE)):
            return f"a row of `{name}` changes with the other rows, or from run to run"
    return ""


def _agree(one: Array, other: Array, tolerance: float) -> bool:
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    return np.allclose(one, other, 0, tolerance * np.abs(one[np.isfinite(one)]).max(initial=0), equal_nan=True)


def describe(error: Exception) -> str:
    """TorchScript puts its own source code before the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    text = lines[-1] if "TorchScript interpreter" in lines[0] else " ".join(lines)
    return text[:400].encode(errors="backslashreplace").decode()
