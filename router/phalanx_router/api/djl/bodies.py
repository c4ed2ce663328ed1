"""LMI's request body. It has TGI's shape, with other defaults and rules, and unknown fields are refused."""

from typing import Annotated

from pydantic import Field

from phalanx_router.api.openai.bodies import Fields
from phalanx_router.api.tgi.bodies import TgiGrammar
from phalanx_router.errors import InvalidRequestError
from phalanx_router.requests import GenerateRequest
from phalanx_router.text.generation_defaults import GenerationDefaults

FIELD_NAMES = {"text": "inputs", "prompts": "inputs", "top_logprobs": "top_n_tokens", "ignore_eos": "ignore_eos_token"}

_Strings = Annotated[list[str], Field(fail_fast=True)]
_SAMPLING_FIELDS = {"temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "watermark"}
_SAMPLING_FIELDS |= {"repetition_penalty", "frequency_penalty", "presence_penalty"}


class LmiParameters(Fields):
    max_new_tokens: int = Field(default=30, gt=0)
    do_sample: bool | None = Field(default=None, description="Unset: implied by a temperature or a filter.")
    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1, description="0 and -1 are off.")
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    watermark: bool = False
    stop_sequences: _Strings = Field(default=[])
    stop: _Strings = Field(default=[], description="More stop sequences.")
    stop_token_ids: list[int] = Field(default=[], fail_fast=True)
    include_stop_str_in_output: bool | None = None
    ignore_eos_token: bool = False
    truncate: int | None = Field(default=None, description="Keeps the input's last tokens.")
    best_of: int | None = None
    top_n_tokens: int = 0
    details: bool | None = None
    decoder_input_details: bool = Field(default=False, description="Adds the prompt's logprobs, and implies details.")
    return_full_text: bool = False
    grammar: TgiGrammar | None = None
    priority: int = Field(default=0, description="From -100 to 100; lower goes first.")

    @property
    def is_sampled(self) -> bool:
        if self.do_sample is not None:
            return self.do_sample
        is_filtered = self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.typical_p < 1
        return is_filtered or "temperature" in self.model_fields_set


class LmiBody(Fields):
    inputs: str | _Strings = Field(examples=["The capital of France is"])
    parameters: LmiParameters = LmiParameters()
    stream: bool = False
    adapters: str | _Strings = Field(default=[], description="A name from --lora-adapters, the same for all inputs.")

    @property
    def prompts(self) -> list[str]:
        return [self.inputs] if isinstance(self.inputs, str) else self.inputs


def translate(body: LmiBody, defaults: GenerationDefaults, adapter: str, as_tgi: bool) -> GenerateRequest:
    """`adapter` is the one that the path or the headers ask for."""
    given = body.parameters
    if body.stream and isinstance(body.inputs, list):
        raise InvalidRequestError("inputs", "must be one string to be streamed")
    if body.stream and given.decoder_input_details:
        raise InvalidRequestError("decoder_input_details", "cannot be streamed")
    adapters = {body.adapters} if isinstance(body.adapters, str) else set(body.adapters)
    if len(adapters := adapters | ({adapter} - {""})) > 1:
        raise InvalidRequestError("adapters", "must be the same for the whole request")
    settings = given.model_dump(include=_SAMPLING_FIELDS, exclude_unset=True)
    if given.top_k == -1:
        settings["top_k"] = 0
    if not given.is_sampled:
        settings["temperature"] = 0.0
    return GenerateRequest(
        prompts=body.prompts,
        sampling=defaults.sampling(settings, temperature=1.0),
        adapter=next(iter(adapters), ""),
        max_new_tokens=given.max_new_tokens,
        stop=given.stop_sequences + given.stop,
        keep_stop_text=as_tgi if given.include_stop_str_in_output is None else given.include_stop_str_in_output,
        stop_token_ids=given.stop_token_ids,
        ignore_eos=given.ignore_eos_token,
        truncate=given.truncate,
        best_of=given.best_of,
        grammar=given.grammar.translated() if given.grammar else None,
        top_logprobs=given.top_n_tokens,
        prompt_logprobs=given.decoder_input_details,
        priority=given.priority,
        stream=body.stream,
    )
