"""A language model as tensors: the `text_input` and `text_output` convention of Triton's vLLM back end."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pydantic_core
from pydantic import Field, field_validator

from phalanx.internal.tensors import DTYPES, FREE, Arrays, DType, TensorSpec, ranges_of
from phalanx_router.api.common.http import check_json_size, parse
from phalanx_router.api.common.sampling_fields import FINISH_REASONS, SamplingFields, submit_sampled
from phalanx_router.api.kserve.tensors import Sent, decode
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Delta, FinishReason
from phalanx_router.errors import InvalidRequestError
from phalanx_router.tensor_models.signature import Signature, check_names

_DEFAULT_MAX_TOKENS = 16
_FIELD_NAMES = {"text": "text_input", "max_new_tokens": "max_tokens", "adapter": "lora_name"}


def _spec(name: str, dtype: str, size: int = 1, optional: bool = False) -> TensorSpec:
    return TensorSpec(name, DTYPES[dtype], ranges_of([size]), optional)


# Each is asked for by name, or with the input `return_NAME`. Those of any size have a value for each answer.
_EXTRA_OUTPUTS = (
    _spec("finish_reason", "string", FREE),
    _spec("cumulative_logprob", "float32", FREE),
    _spec("num_input_tokens", "uint32"),
    _spec("num_output_tokens", "uint32", FREE),
)
_INPUTS = (
    _spec("text_input", "string"),
    _spec("stream", "bool", optional=True),
    _spec("sampling_parameters", "string", optional=True),
    _spec("exclude_input_in_output", "bool", optional=True),
    *(_spec(f"return_{output.name}", "bool", optional=True) for output in _EXTRA_OUTPUTS),
)
SIGNATURE = Signature(
    {spec.name: spec for spec in _INPUTS},
    {spec.name: spec for spec in (_spec("text_output", "string", FREE), *_EXTRA_OUTPUTS)},
)


class TextBody(SamplingFields):
    """A request's inputs, parameters and sampling parameters together. Numbers may come as strings."""

    text_input: str
    stream: bool = False
    exclude_input_in_output: bool | None = None
    return_finish_reason: bool = False
    return_cumulative_logprob: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False
    lora_name: str = ""
    # Clients that were written for TensorRT-LLM send these two, with an empty string for none.
    stop_words: list[str] = Field(default=[], fail_fast=True)
    bad_words: list[str] = Field(default=[], fail_fast=True)

    @field_validator("stop_words", "bad_words", mode="before")
    @classmethod
    def _drop_empty_words(cls, given: Any) -> Any:
        return [word for word in (given if isinstance(given, list) else [given]) if word != ""]

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _read_json_text(cls, given: Any) -> Any:
        """Triton takes it only as text."""
        return _from_json("structured_outputs", given) if isinstance(given, str) else given


def _from_json(field: str, text: str | bytes) -> Any:
    json = text.encode() if isinstance(text, str) else text
    check_json_size(field, json)
    try:
        return pydantic_core.from_json(json)
    except ValueError as error:
        raise InvalidRequestError(field, f"is not JSON: {error}") from None


def read(inputs: Mapping[str, Any], parameters: Mapping[str, Any], may_stream: bool) -> TextBody:
    """Inputs go before `sampling_parameters`, and those before the request's parameters."""
    sampling = {**parameters, **inputs}.get("sampling_parameters")
    if isinstance(sampling, str | bytes):
        sampling = _from_json("sampling_parameters", sampling.strip() or "{}")
    if not isinstance(sampling, dict | None):
        raise InvalidRequestError("sampling_parameters", "must be a JSON object")
    body = parse(TextBody, {**parameters, **(sampling or {}), **inputs, "sampling_parameters": None})
    if body.stream and not may_stream:
        raise InvalidRequestError("stream", "needs ModelStreamInfer or generate_stream, since this call has one reply")
    if body.bad_words:
        raise InvalidRequestError("bad_words", "is not supported; `logit_bias` can ban tokens")
    return body


def values_of(sent: Iterable[Sent]) -> dict[str, Any]:
    def declare(name: str, dtype: DType, shape: Sequence[int]) -> int:
        SIGNATURE.check_input(name, dtype, shape)
        return 1

    # MLServer's codecs give a list of one value the shape [1, 1].
    flat = (each._replace(shape=[1]) if each.content_type and list(each.shape) == [1, 1] else each for each in sent)
    arrays = decode(flat, declare)
    SIGNATURE.check_complete(arrays)
    return {name: array.item() for name, array in arrays.items()}


class Generation:
    """One request, from its submission to its output tensors."""

    def __init__(self, request: GenerationRequest, body: TextBody, outputs: Sequence[str] = ()) -> None:
        check_names("outputs", outputs, SIGNATURE.outputs)
        self._request, self._body = request, body
        extras = [spec.name for spec in _EXTRA_OUTPUTS if getattr(body, f"return_{spec.name}")]
        self._outputs = outputs or ["text_output", *extras]
        excludes_input = body.stream if body.exclude_input_in_output is None else body.exclude_input_in_output
        self._prefix = "" if excludes_input else body.text_input
        self._unsent: defaultdict[int, list[str]] = defaultdict(list)  # by choice, a text for each token
        self._reasons: dict[int, FinishReason | None] = {}  # by choice, as far as its deltas have been given out
        self._logprobs: dict[int, float] = {}

    async def submit(self, model: LanguageModel, adapter: str) -> None:
        """`adapter` is the one that the model's name stood for."""
        body = self._body
        if adapter and body.lora_name not in ("", adapter):
            raise InvalidRequestError("lora_name", f"cannot be combined with the model {adapter}, another adapter")
        await submit_sampled(
            self._request,
            model,
            body,
            _FIELD_NAMES,
            prompts=[body.text_input],
            adapter=adapter or body.lora_name,
            max_new_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            stop=[*body.stop_strings, *body.stop_words],
            stream=body.stream,
        )

    async def whole(self) -> Arrays:
        async for deltas in self._request.stream(keep_alive=lambda: asyncio.sleep(0)):
            self._add(deltas)
        return self.tensors()

    async def stream(
        self, send: Callable[[Arrays], Awaitable[None]], keep_alive: Callable[[], Awaitable[None]]
    ) -> None:
        """A request that is not streamed has one response, at its end."""
        async for deltas in self._request.stream(keep_alive):
            self._add(deltas)
            if self._body.stream or self._request.is_drained:
                await send(self.tensors())

    def _add(self, deltas: Sequence[Delta]) -> None:
        for index, token, text, finish_reason, _ in deltas:
            self._reasons[index] = finish_reason
            if token is not None:
                self._unsent[index].append(text)
                self._logprobs[index] = self._logprobs.get(index, 0.0) + (token.logprob or 0.0)

    def tensors(self) -> Arrays:
        """The next response, with what has been added since the last."""
        choices, prefix, unsent = range(len(self._request.choices)), self._prefix, self._unsent
        self._prefix, self._unsent = "", defaultdict(list)
        reasons = [FINISH_REASONS[self._reasons.get(index)] for index in choices]
        values: dict[str, Sequence[Any]] = {
            "text_output": [(prefix + "".join(unsent[index])).encode() for index in choices],
            "finish_reason": [(reason or "None").encode() for reason in reasons],
            "cumulative_logprob": [self._logprobs.get(index, 0.0) for index in choices],
            "num_input_tokens": [len(self._request.choices[0].valid.prompt_ids)],
            "num_output_tokens": [len(unsent[index]) for index in choices],
        }
        return {name: np.array(values[name], SIGNATURE.outputs[name].dtype) for name in self._outputs}
