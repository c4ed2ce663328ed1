"""The data types between the protocols and the engine: prompts, grammars, generation inputs and deltas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from phalanx.internal.sampling_params import GREEDY, SamplingParams

MAX_MESSAGES = 10_000


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # as chat templates expect them
    tools: Sequence[Mapping[str, Any]] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class JsonSchema:
    schema: Mapping[str, Any] | bool | str  # a string is JSON text


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class OneOf:
    texts: Sequence[str]


@dataclass(frozen=True)
class LarkGrammar:
    source: str  # in llguidance's dialect of Lark, or in GBNF


@dataclass(frozen=True)
class FunctionCalls:
    """A JSON list of calls, each written exactly as {"name": NAME, "arguments": ARGUMENTS}."""

    schemas: Mapping[str, Mapping[str, Any]]  # of each function's arguments
    several: bool


Grammar = JsonSchema | Regex | OneOf | LarkGrammar | FunctionCalls
ANY_OBJECT = JsonSchema({"type": "object"})


@dataclass(frozen=True)
class GenerationInput:
    prompts: Sequence[Prompt]
    sampling: SamplingParams = GREEDY
    adapter: str = ""  # by name; empty is the base model
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    keep_stop_text: bool = False
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    truncate: int | None = None
    n: int = 1  # answers per prompt
    best_of: int | None = None  # how many to generate for each prompt, if more than n
    grammar: Grammar | None = None
    shown_special_tokens: Sequence[str] = ()  # those that stay in the text
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    priority: int = 0  # lower goes first
    stream: bool = False


class FinishReason(Enum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: Sequence["Token"] = ()


class Delta(NamedTuple):
    """One step of one choice. Only a request for no new tokens has a delta without a token."""

    choice: int
    token: Token | None
    text: str
    finish_reason: FinishReason | None


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int


@dataclass
class Timings:
    """Seconds in each phase of a request, in order."""

    validate: float = 0.0
    queue: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0

    @property
    def total(self) -> float:
        return self.validate + self.queue + self.prefill + self.decode
