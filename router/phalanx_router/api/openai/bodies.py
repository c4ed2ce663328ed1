"""OpenAI's request bodies, with the extensions that other servers have made common. Unknown fields are refused."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import Field, StrictInt, field_validator

from phalanx_router.api.common.fields import FAIL_FAST, Fields, Strings, TokenIds, check_count, hint
from phalanx_router.api.common.http import Json
from phalanx_router.api.common.sampling_fields import SamplingFields
from phalanx_router.api.openai.conversation import ConversationFields
from phalanx_router.pooling.types import MAX_INPUTS

_TextsOrIds = str | Strings | TokenIds | Annotated[list[TokenIds], FAIL_FAST]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Puts the usage so far in every chunk.")
    include_obfuscation: Literal[False, True] = hint(False)


class AddressedBody(Fields):
    model: str = ""
    user: str = hint("")


class EmbeddingBody(AddressedBody):
    input: _TextsOrIds = Field(examples=["A cat sat on the mat."])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None
    prompt_name: str | None = Field(default=None, description="One of the model's sentence-transformers prompts.")

    @field_validator("input", mode="before")
    @classmethod
    def _count_inputs(cls, given: Any) -> Any:
        if isinstance(given, list) and given and not isinstance(given[0], int):
            check_count(len(given), MAX_INPUTS, "items")
        return given

    @property
    def inputs(self) -> Sequence[str | Sequence[int]]:
        if isinstance(self.input, str) or not self.input or isinstance(self.input[0], int):
            return [cast(str | list[int], self.input)]
        return self.input


class SharedBody(AddressedBody, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Keeps the prompt's last tokens; -1 is as many as leave room for the answer."
    )


class CompletionBody(SharedBody):
    prompt: _TextsOrIds = Field(examples=["Once upon a time"])
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None


class ChatBody(SharedBody, ConversationFields):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    cache_control: Json | None = hint()
    metadata: Json | None = hint()
    prediction: Json | None = hint()
    prompt_cache_key: str | None = hint()
    prompt_cache_options: Json | None = hint()
    prompt_cache_retention: str | None = hint()
    safety_identifier: str | None = hint()
    service_tier: str | None = hint()
    store: Literal[False, True] = hint(False)
    # Clients spell out defaults, and only these values of them can be honoured.
    modalities: Annotated[list[Literal["text"]], FAIL_FAST] = Field(default=["text"], min_length=1)
    verbosity: Literal["medium"] = "medium"


class TokenizePromptBody(AddressedBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(AddressedBody, ConversationFields):
    add_special_tokens: bool = Field(default=False, description="Adds a start token if the template wrote none.")
    return_token_strs: bool = False


class DetokenizeBody(AddressedBody):
    tokens: TokenIds = Field(examples=[[5, 6, 7]])
