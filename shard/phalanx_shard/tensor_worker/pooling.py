"""Pooling for embedding models (mean, CLS, last token), done here so that per-token vectors stay in the worker."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from phalanx.internal.errors import FatalError
from phalanx.internal.tensors import DTYPES, FREE, POOLED_OUTPUT, TOKEN_INPUTS, Array, Arrays, TensorSpec, ranges_of
from phalanx_shard.tensor_worker.runtime import Runtime

_NEEDED_INPUTS, _OTHER_INPUTS = TOKEN_INPUTS[:2], TOKEN_INPUTS[2:]


class Pooled(Runtime):
    def __init__(self, model: Runtime, pooling: str, output: str | None, max_tokens: int) -> None:
        """Raises FatalError if the model does not take tokens, or lacks that output."""
        self._model, self._pooling = model, pooling
        names = [spec.name for spec in model.inputs if spec.name in TOKEN_INPUTS or not spec.optional]
        if not set(_NEEDED_INPUTS) <= set(names) <= set(TOKEN_INPUTS):
            raise FatalError(
                f"an embedding model takes {' and '.join(_NEEDED_INPUTS)}, and may take {' and '.join(_OTHER_INPUTS)}; "
                f"this one takes {', '.join(names)} (`inputs` in config.yaml can rename them)"
            )
        self.inputs = [_for_tokens(spec, max_tokens) for spec in model.inputs if spec.name in names]
        self.example_shapes = model.example_shapes

        known = [spec.name for spec in model.outputs]
        if known and output not in (None, *known):
            raise FatalError(f"embedding.output is {output!r}, but the model's outputs are {', '.join(known)}")
        if POOLED_OUTPUT in known:
            raise FatalError(f"the name {POOLED_OUTPUT} is taken; `outputs` in config.yaml can rename the model's own")
        self._source = output or next(iter(known), None)  # None is the first, where only a run tells the names
        self.outputs = [*model.outputs, TensorSpec(POOLED_OUTPUT, DTYPES["float32"], ranges_of([FREE, FREE]))]

    def run(self, inputs: Arrays, output_names: Collection[str] = ()) -> Arrays:
        wanted = output_names or [spec.name for spec in self.outputs]
        if POOLED_OUTPUT not in wanted:
            return self._model.run(inputs, wanted)
        own = self._model.run(inputs, {*wanted, self._source} - {POOLED_OUTPUT} if self._source else ())
        source = self._source or next(iter(own), "")
        if source not in own:
            raise ValueError(f"it has no output {source!r} (embedding.output)")
        pooled = self._pool(source, own[source], inputs["attention_mask"] != 0)
        return {name: pooled if name == POOLED_OUTPUT else own[name] for name in wanted}

    def _pool(self, name: str, states: Array, mask: Array) -> Array:
        leading, axes = (mask.shape[:1], "batch") if self._pooling == "none" else (mask.shape, "batch, tokens")
        if states.shape[:-1] != leading or states.dtype.kind != "f":
            raise ValueError(
                f"`pooling: {self._pooling}` needs floats of the shape [{axes}, width], and for {list(mask.shape)} "
                f"tokens `{name}` is {states.dtype} {list(states.shape)}; see embedding.output"
            )
        if self._pooling == "mean":
            sums = states.sum(axis=1, dtype=np.float32, where=mask[:, :, None])
            states = sums / np.maximum(mask.sum(axis=1, keepdims=True), 1)
        elif self._pooling == "cls":
            states = states[np.arange(len(mask)), mask.argmax(axis=1)]
        elif self._pooling == "last":
            states = states[np.arange(len(mask)), -1 - mask[:, ::-1].argmax(axis=1)]
        return states.astype(np.float32)


def _for_tokens(spec: TensorSpec, max_tokens: int) -> TensorSpec:
    """With what TorchScript does not record filled in, so that it is warmed up and batched like the others."""
    ranges = spec.ranges or ranges_of([FREE, FREE])
    if len(ranges) != 2 or 1 not in ranges[0]:
        raise FatalError(f"`{spec.name}` must have the shape [batch, tokens], and allow a batch of one")
    if max_tokens > ranges[1][-1]:
        raise FatalError(f"embedding.max_tokens is {max_tokens}, but `{spec.name}` takes at most {ranges[1][-1]}")
    return replace(spec, dtype=spec.dtype or DTYPES["int64"], ranges=ranges, optional=False)
