"""A request for embeddings or scores, whichever API it came through and whichever kind of model answers it.

with PoolingRequest("tei", headers) as request:
    request.choose(registry, EMBED, name)
    pooled = await request.embed(inputs, options)
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np

from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.pooling_run import PoolingRun
from phalanx_router.errors import InvalidRequestError, RequestError, UnavailableError
from phalanx_router.lifecycle.registry import Registry, Task
from phalanx_router.pooling.backend import PoolingBackend
from phalanx_router.pooling.inputs import FOREIGN_IDS_HINT
from phalanx_router.pooling.tasks import CLASSIFY, EMBED, RERANK
from phalanx_router.pooling.types import MAX_INPUTS, Floats, InputOptions, Pair, PooledInput, PoolingInput, Tokens
from phalanx_router.tensor_models.embedder import Embedder
from phalanx_router.tensor_models.request import TensorRequest

logger = logging.getLogger(__name__)

_OPERATIONS = {EMBED: "embeddings", RERANK: "rerank", CLASSIFY: "classify"}


class PoolingRequest(TensorRequest):
    # These two are set by `choose`.
    model_name: str
    backend: PoolingBackend

    def __init__(self, api: str, headers: Mapping[str, str], timeout_seconds: float | None = None) -> None:
        super().__init__(api, headers, timeout_seconds)
        self._headers = headers
        self._language_model: LanguageModel | None = None
        self._pooling_run: PoolingRun | None = None
        self.input_tokens = 0

    def choose(self, registry: Registry, task: Task[Any, Any], name: str) -> None:
        """The name may be left out if only one model does the task."""
        registry.refuse_if_draining()
        if not name and len(names := [model.name for model in registry.entries(task)]) > 1:
            raise InvalidRequestError("model", f"must say which {task.name} model is meant: {', '.join(names)}")
        entry = registry.entry(task, name)
        backend: PoolingBackend | None
        if isinstance(entry, LanguageModel):
            self._hold(entry.find())
            self._language_model, backend = entry, entry.pooling
        else:
            backend = self.use(registry, entry.name).embedder
        self.model_name = entry.name
        self.name_operation(_OPERATIONS[task], entry.name)
        if backend is None or bool(backend.config.labels) == (task is EMBED):
            why = entry.problem or f"{self.version.label} was loaded without that `embedding` in its config"
            raise UnavailableError(f"{entry.name} is not ready to {'embed' if task is EMBED else 'score'}: {why}")
        self.backend = backend

    async def embed(
        self,
        inputs: Sequence[PoolingInput],
        options: InputOptions,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> list[PooledInput]:
        """Unless `normalize` says, the model's own files do."""
        width, least = self.backend.width, self.backend.least_width
        if dimensions is not None and not (least or width) <= dimensions <= width:
            allowed = f"from {least} to {width}" if (least or width) < width else width
            setting = " (embedding.min_dimensions)" * (self._language_model is None)
            raise InvalidRequestError("dimensions", f"must be {allowed} for this model{setting}")
        self.annotate({"gen_ai.embeddings.dimension.count": dimensions or width})
        pooled = await self.pool(inputs, options)
        vectors = np.stack([each.values[: dimensions or width] for each in pooled])
        if self.backend.config.normalize if normalize is None else normalize:
            lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
            vectors = (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
        return [PooledInput(each.tokens, vector) for each, vector in zip(pooled, vectors, strict=True)]

    async def pool(self, inputs: Sequence[PoolingInput], options: InputOptions) -> list[PooledInput]:
        """The model's own results: vectors, or logits."""
        check_count(options.field, len(inputs))
        if self.backend.config.output == "token_scores" and not all(isinstance(each, str) for each in inputs):
            raise InvalidRequestError(options.field, "must be single texts, since this model labels their tokens")

        def tokenize() -> list[Tokens]:
            tokens = self.backend.tokenizer.encode(inputs, options)
            self._check_ids(options.field, [each for each in inputs if not isinstance(each, str | Pair)])
            return tokens

        return await self._run_all(tokenize)

    async def score_chunks(
        self, query: str, documents: Sequence[str], most_chunks: int, most_tokens: int | None
    ) -> list[PooledInput]:
        """Each document's best chunk, with its one logit."""
        check_count("documents", len(documents))
        counts: list[int] = []

        def tokenize() -> list[Tokens]:
            chunked = self.backend.tokenizer.encode_in_chunks(query, documents, most_chunks, most_tokens)
            counts.extend(map(len, chunked))
            return list(chain.from_iterable(chunked))

        pooled = iter(await self._run_all(tokenize))
        return [max(islice(pooled, count), key=lambda each: float(each.values[0])) for count in counts]

    def on_error(self, error: RequestError) -> None:
        super().on_error(error)
        if self._pooling_run is not None:
            self._pooling_run.on_error(error)

    def _known_names(self) -> Sequence[str]:
        return ()

    def _end(self, outcome: str) -> dict[str, Any]:
        self._pooling_run = None
        if self._language_model is None:
            return super()._end(outcome)
        return {"model": self.model_name, "input_tokens": self.input_tokens}

    async def _run_all(self, tokenize: Callable[[], list[Tokens]]) -> list[PooledInput]:
        with self._permit() as caller:
            inputs = await self.backend.in_worker(tokenize)
            if self._error is not None:
                raise self._error
            self.input_tokens = sum(len(each.ids) for each in inputs)
            self.annotate({"gen_ai.response.model": self.model_name, "gen_ai.usage.input_tokens": self.input_tokens})
            results: Sequence[Floats]
            if isinstance(self.backend, Embedder):
                results = await self.backend.pool(self.infer, self.version.max_batch_rows, inputs)
            else:
                assert self._language_model is not None
                self._pooling_run = PoolingRun(self._language_model, inputs, caller, self._span)
                results = await self._pooling_run.results()
            return list(map(PooledInput, inputs, results))

    @contextmanager
    def _permit(self) -> Iterator[int]:
        """One for the request, however many inputs it has. Yields the caller's number."""
        if (model := self._language_model) is None:
            assert isinstance(self.backend, Embedder)
            with self.backend.permit():
                yield 0
            return
        caller = model.keys.caller(self._headers)
        assert caller is not None, "authentication lets nobody else through"
        model.admission.acquire(caller, 1)
        try:
            yield caller
        finally:
            model.admission.release(caller, 1)

    def _check_ids(self, field: str, inputs: Sequence[Sequence[int]]) -> None:
        """A repository's models take any ids that are in range."""
        backend, most = self.backend, self.backend.tokenizer.max_tokens
        if any(
            map(
                backend.tokenizer.are_foreign,
                (ids if len(ids) <= most else [*ids[:most], *ids[-most:]] for ids in inputs),
            )
        ):
            problem = f"has token ids that this model's tokenizer could not have given. {FOREIGN_IDS_HINT}"
            if not isinstance(backend, Embedder):
                raise InvalidRequestError(field, problem)
            if backend.is_warning_due():
                logger.warning(f"a request {problem}", extra={"model": self.model_name})


def check_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InvalidRequestError(field, f"must have 1 to {MAX_INPUTS} items, not {count}")
