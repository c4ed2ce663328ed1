"""TGI's results, events and headers. `as_lmi` spells the tokens as DJL Serving does."""

from typing import Any

from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Delta, Token
from phalanx_router.text.tokenizer import Tokenizer


class _Speller:
    def __init__(self, tokenizer: Tokenizer, as_lmi: bool) -> None:
        self._tokenizer, self._as_lmi = tokenizer, as_lmi

    def plain(self, token: Token) -> dict[str, Any]:
        key = "log_prob" if self._as_lmi else "logprob"
        return {"id": token.id, "text": self._tokenizer.token_text(token.id), key: token.logprob}

    def marked(self, token: Token) -> dict[str, Any]:
        special = token.id in self._tokenizer.special_ids
        mark = {"special": special} if not self._as_lmi else {"special_token": True} if special else {}
        return self.plain(token) | mark

    def generated(self, delta: Delta) -> dict[str, Any]:
        """Clients join these texts, so they are the stream's own pieces. TGI's clients skip the special ones."""
        assert delta.token is not None
        token = self.marked(delta.token)
        return token if token.get("special") else {**token, "text": delta.text}

    def alternatives(self, delta: Delta) -> list[dict[str, Any]]:
        assert delta.token is not None
        return [self.marked(token) for token in delta.token.alternatives]


def result(
    request: GenerationRequest, prefix: str, with_details: bool, prompt_index: int = 0, as_lmi: bool = False
) -> dict[str, Any]:
    speller = _Speller(request.model.tokenizer, as_lmi)
    best, *others = request.ranked(prompt_index)
    reply: dict[str, Any] = {"generated_text": prefix + best.text}
    if with_details:
        reply["details"] = _details(best, speller)
    if with_details and others:
        sequences = [{"generated_text": prefix + other.text, **_details(other, speller)} for other in others]
        reply["details"]["best_of_sequences"] = sequences
    return reply


def stream_event(
    request: GenerationRequest, index: int, delta: Delta, prefix: str, with_details: bool, as_lmi: bool = False
) -> dict[str, Any]:
    speller, choice = _Speller(request.model.tokenizer, as_lmi), request.choices[0]
    reply = {"index": index, "token": speller.generated(delta), "generated_text": None, "details": None}
    if choice.valid.sampling.top_logprobs:
        reply["top_tokens"] = speller.alternatives(delta)
    if delta.finish_reason is not None:
        reply["generated_text"] = prefix + choice.text
        if with_details:
            reply["details"] = {**_ending(choice), "input_length": len(choice.valid.prompt_ids)}
    return reply


def stream_headers(request: GenerationRequest, inputs: str) -> dict[str, str]:
    info = request.model.info
    return {"x-compute-type": f"{info.num_shards}-{info.device}", "x-compute-characters": str(len(inputs))}


def result_headers(request: GenerationRequest, inputs: str) -> dict[str, str]:
    timings, generated = request.timings, request.ranked()[0].num_output_tokens
    inference = timings.prefill + timings.decode
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validate,
        "x-queue-time": timings.queue,
        "x-inference-time": inference,
        "x-time-per-token": inference / generated,
    }
    return {
        **stream_headers(request, inputs),
        **{name: str(int(1000 * value)) for name, value in seconds.items()},
        "x-compute-time": f"{timings.total:.6f}",
        "x-prompt-tokens": str(request.usage.input_tokens),
        "x-generated-tokens": str(generated),
    }


def _ending(choice: Choice) -> dict[str, Any]:
    assert choice.finish_reason is not None
    return {
        "finish_reason": choice.finish_reason.value,
        "generated_tokens": choice.num_output_tokens,
        "seed": choice.seed,
    }


def _details(choice: Choice, speller: _Speller) -> dict[str, Any]:
    details = {
        **_ending(choice),
        "prefill": [speller.plain(token) for token in choice.prompt_tokens],
        "tokens": [speller.generated(delta) for delta in choice.deltas],
    }
    if choice.valid.sampling.top_logprobs:
        details["top_tokens"] = [speller.alternatives(delta) for delta in choice.deltas]
    return details
