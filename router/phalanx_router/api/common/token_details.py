"""TGI's results and stream events, with per-token `details`, and its wording of overflow. DJL Serving copies them."""

from typing import Any

from phalanx_router.api.common.large_json import LongList
from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Delta, Token
from phalanx_router.errors import ContextOverflowError, RequestError
from phalanx_router.text.tokenizer import Tokenizer


class TokenSpeller:
    """Writes tokens as TGI does."""

    logprob_key = "logprob"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def plain(self, token: Token) -> dict[str, Any]:
        return {"id": token.id, "text": self._tokenizer.token_text(token.id), self.logprob_key: token.logprob}

    def marked(self, token: Token) -> dict[str, Any]:
        return self.plain(token) | self.mark(token.id in self._tokenizer.special_ids)

    def mark(self, is_special: bool) -> dict[str, bool]:
        return {"special": is_special}

    def generated(self, delta: Delta) -> dict[str, Any]:
        """Clients join these texts, so they are the stream's own pieces. TGI's clients skip the special ones."""
        assert delta.token is not None
        token = self.marked(delta.token)
        return token if token.get("special") else {**token, "text": delta.text}

    def alternatives(self, delta: Delta) -> list[dict[str, Any]]:
        assert delta.token is not None
        return [self.marked(token) for token in delta.token.alternatives]


def result(
    request: GenerationRequest,
    prefix: str,
    with_details: bool,
    prompt_index: int = 0,
    spelling: type[TokenSpeller] = TokenSpeller,
) -> dict[str, Any]:
    speller = spelling(request.model.tokenizer)
    best, *others = request.ranked(prompt_index)
    reply: dict[str, Any] = {"generated_text": prefix + best.text}
    if with_details:
        reply["details"] = _details(best, speller)
    if with_details and others:
        sequences = [{"generated_text": prefix + other.text, **_details(other, speller)} for other in others]
        reply["details"]["best_of_sequences"] = sequences
    return reply


def stream_event(
    request: GenerationRequest,
    index: int,
    delta: Delta,
    prefix: str,
    with_details: bool,
    spelling: type[TokenSpeller] = TokenSpeller,
) -> dict[str, Any]:
    speller, choice = spelling(request.model.tokenizer), request.choices[0]
    reply = {"index": index, "token": speller.generated(delta), "generated_text": None, "details": None}
    if choice.valid.sampling.top_logprobs:
        reply["top_tokens"] = speller.alternatives(delta)
    if delta.finish_reason is not None:
        reply["generated_text"] = prefix + choice.text
        if with_details:
            reply["details"] = {**_ending(choice), "input_length": len(choice.valid.prompt_ids)}
    return reply


def error_message(error: RequestError) -> str:
    """These errors have no code, so LiteLLM and others know an overflow by its words."""
    if not isinstance(error, ContextOverflowError):
        return str(error)
    return (
        f"`inputs` tokens + `max_new_tokens` must be <= {error.limit}. "
        f"Given: {error.input_tokens} `inputs` tokens and {error.new_tokens} `max_new_tokens`"
    )


def _ending(choice: Choice) -> dict[str, Any]:
    assert choice.finish_reason is not None
    return {
        "finish_reason": choice.finish_reason.value,
        "generated_tokens": choice.num_output_tokens,
        "seed": choice.seed,
    }


def _details(choice: Choice, speller: TokenSpeller) -> dict[str, Any]:
    details = {
        **_ending(choice),
        "prefill": LongList(lambda: map(speller.plain, choice.prompt_tokens)),
        "tokens": LongList(lambda: map(speller.generated, choice.deltas)),
    }
    if choice.valid.sampling.top_logprobs:
        details["top_tokens"] = LongList(lambda: map(speller.alternatives, choice.deltas))
    return details
