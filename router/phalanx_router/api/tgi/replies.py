"""TGI's results, events and headers."""

from typing import Any

from phalanx_router.call import Call
from phalanx_router.choice import Choice
from phalanx_router.requests import Delta, Token
from phalanx_router.text.tokenizer import Tokenizer


def result(call: Call, prefix: str, with_details: bool) -> dict[str, Any]:
    tokenizer = call.model.tokenizer
    best, *others = call.ranked()
    reply: dict[str, Any] = {"generated_text": prefix + best.text}
    if with_details:
        reply["details"] = _details(best, tokenizer)
    if with_details and others:
        sequences = [{"generated_text": prefix + other.text, **_details(other, tokenizer)} for other in others]
        reply["details"]["best_of_sequences"] = sequences
    return reply


def stream_event(call: Call, index: int, delta: Delta, prefix: str, with_details: bool) -> dict[str, Any]:
    tokenizer, choice = call.model.tokenizer, call.choices[0]
    reply = {"index": index, "token": _generated(delta, tokenizer), "generated_text": None, "details": None}
    if choice.valid.sampling.top_logprobs:
        reply["top_tokens"] = _alternatives(delta, tokenizer)
    if delta.finish_reason is not None:
        reply["generated_text"] = prefix + choice.text
        if with_details:
            reply["details"] = {**_ending(choice), "input_length": len(choice.valid.prompt_ids)}
    return reply


def stream_headers(call: Call, inputs: str) -> dict[str, str]:
    info = call.model.info
    return {"x-compute-type": f"{info.num_shards}-{info.device}", "x-compute-characters": str(len(inputs))}


def result_headers(call: Call, inputs: str) -> dict[str, str]:
    timings, generated = call.timings, call.ranked()[0].num_output_tokens
    inference = timings.prefill + timings.decode
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validate,
        "x-queue-time": timings.queue,
        "x-inference-time": inference,
        "x-time-per-token": inference / generated,
    }
    return {
        **stream_headers(call, inputs),
        **{name: str(int(1000 * value)) for name, value in seconds.items()},
        "x-compute-time": f"{timings.total:.6f}",
        "x-prompt-tokens": str(call.usage.input_tokens),
        "x-generated-tokens": str(generated),
    }


def _ending(choice: Choice) -> dict[str, Any]:
    assert choice.finish_reason is not None
    return {
        "finish_reason": choice.finish_reason.value,
        "generated_tokens": choice.num_output_tokens,
        "seed": choice.seed,
    }


def _details(choice: Choice, tokenizer: Tokenizer) -> dict[str, Any]:
    prefill = [{"id": t.id, "text": tokenizer.token_text(t.id), "logprob": t.logprob} for t in choice.prompt_tokens]
    details = {
        **_ending(choice),
        "prefill": prefill,
        "tokens": [_generated(delta, tokenizer) for delta in choice.deltas],
    }
    if choice.valid.sampling.top_logprobs:
        details["top_tokens"] = [_alternatives(delta, tokenizer) for delta in choice.deltas]
    return details


def _generated(delta: Delta, tokenizer: Tokenizer) -> dict[str, Any]:
    """Clients join the texts of the tokens that are not special, so those are the stream's own pieces."""
    assert delta.token is not None
    token = _token(delta.token, tokenizer)
    return token if token["special"] else {**token, "text": delta.text}


def _alternatives(delta: Delta, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    assert delta.token is not None
    return [_token(token, tokenizer) for token in delta.token.alternatives]


def _token(token: Token, tokenizer: Tokenizer) -> dict[str, Any]:
    special = token.id in tokenizer.special_ids
    return {"id": token.id, "text": tokenizer.token_text(token.id), "logprob": token.logprob, "special": special}
