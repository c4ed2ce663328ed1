"""A version of a tensor model as a source of embeddings: its tokenizer, and batches of inputs of similar length.

Inputs are padded to one of a few lengths, so that the batcher finds equal shapes in different requests.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np

from phalanx.internal.errors import FatalError
from phalanx.internal.tensors import POOLED_OUTPUT, TOKEN_INPUTS, Array, Arrays
from phalanx_router.errors import GenerationError, InvalidRequestError, OverloadedError, RequestError
from phalanx_router.tensor_models.config import EmbeddingConfig
from phalanx_router.tensor_models.signature import Signature
from phalanx_router.text.embedding_inputs import EmbeddingTokenizer, Tokens

Infer = Callable[[Arrays, Collection[str]], Awaitable[Arrays]]

# A large request goes in parts of this size, and others get their turn in between.
_TOKENS_PER_PART = 4096
# Past the first, none is over half as long again as the one before.
_PADDED_LENGTHS = (8, *(factor << shift for shift in range(3, 30) for factor in (2, 3)))


class Embedder:
    _width: int  # set by `try_out`

    def __init__(
        self, directory: Path, config: EmbeddingConfig, signature: Signature, max_requests: int, threads: int
    ) -> None:
        """The worker has checked that the model takes tokens. Raises FatalError if the tokenizer will not do."""
        self._config, self._inputs = config, signature.inputs.values()
        least = max(spec.ranges[1].start for spec in self._inputs if spec.ranges)
        self._lengths = sorted({max(least, min(length, config.max_tokens)) for length in _PADDED_LENGTHS})
        self._tokenizer = EmbeddingTokenizer(directory / "tokenizer.json", config.max_tokens, config.truncate)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="tokenizing")
        self._requests, self._max_requests = 0, max_requests

    async def try_out(self, infer: Infer) -> None:
        """So that a model with too few positions or too small a vocabulary fails now, and not some later request."""
        count, last_id = self._config.max_tokens, self._tokenizer.vocab_size - 1
        try:
            await self._run(infer, [Tokens([0])])
            self._width = (await self._run(infer, [Tokens([last_id] * count)])).shape[1]
        except RequestError as error:
            tried = f"1 to {count} tokens (embedding.max_tokens) with ids up to {last_id} (tokenizer.json)"
            raise FatalError(f"it cannot embed {tried}: {error}") from error
        if (self._config.min_dimensions or 0) > self._width:
            raise FatalError(f"embedding.min_dimensions is more than its {self._width} dimensions")

    async def embed(
        self, infer: Infer, max_rows: int, inputs: Sequence[str | Sequence[int]], dimensions: int | None
    ) -> tuple[list[Tokens], Array]:
        """Each input's tokens, and float32 [inputs, dimensions] in the same order.

        A request has one part in the queue at a time, so it never waits for itself there, and the queue has room
        for all that are let in here.
        """
        dimensions = self._check_dimensions(dimensions)
        if self._requests >= self._max_requests:
            raise OverloadedError(f"the model is at its limit of {self._max_requests} requests (max_queue_size)")
        self._requests += 1
        try:
            tokens = await asyncio.get_running_loop().run_in_executor(self._threads, self._tokenizer.encode, inputs)
            vectors = np.empty((len(tokens), dimensions), np.float32)
            for part in self._parts(tokens, max_rows):
                pooled = (await self._run(infer, [tokens[index] for index in part]))[:, :dimensions]
                vectors[part] = _unit_length(pooled) if self._config.normalize else pooled
            return tokens, vectors
        finally:
            self._requests -= 1

    def _check_dimensions(self, wanted: int | None) -> int:
        least = self._config.min_dimensions or self._width
        if wanted is None or least <= wanted <= self._width:
            return wanted or self._width
        allowed = f"from {least} to {self._width}" if least < self._width else self._width
        raise InvalidRequestError("dimensions", f"must be {allowed} for this model (embedding.min_dimensions)")

    def _parts(self, tokens: Sequence[Tokens], max_rows: int) -> Iterator[list[int]]:
        """Indexes of inputs that are padded to the same length."""
        lengths = [self._padded_length(len(each.ids)) for each in tokens]
        for length, group in groupby(sorted(range(len(tokens)), key=lengths.__getitem__), lengths.__getitem__):
            indexes, rows = list(group), max(1, min(max_rows, _TOKENS_PER_PART // length))
            yield from (indexes[start : start + rows] for start in range(0, len(indexes), rows))

    def _padded_length(self, length: int) -> int:
        return self._lengths[bisect_left(self._lengths, length)]

    async def _run(self, infer: Infer, tokens: Sequence[Tokens]) -> Array:
        counts = np.array([len(each.ids) for each in tokens])
        positions = np.arange(self._padded_length(counts.max()))
        mask = positions < counts[:, None]
        ids = np.zeros(mask.shape, np.int64)  # any id will do under the mask
        ids[mask] = np.concatenate([each.ids for each in tokens])
        values = dict(zip(TOKEN_INPUTS, (ids, mask, np.zeros_like(ids), positions * mask), strict=True))
        inputs = {spec.name: values[spec.name].astype(spec.dtype) for spec in self._inputs}
        pooled = (await infer(inputs, [POOLED_OUTPUT]))[POOLED_OUTPUT]
        if not np.isfinite(pooled).all():
            raise GenerationError("the model gave an embedding that is not finite")
        return pooled


def _unit_length(vectors: Array) -> Array:
    lengths: Array = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)
