"""OpenAI's Completions, with echo and logprobs."""

import asyncio
from collections.abc import Sequence
from typing import cast

from fastapi import Response

from phalanx_router.api.common.exchange import Exchange
from phalanx_router.api.common.http import Json, json_response
from phalanx_router.api.common.model_names import find_model
from phalanx_router.api.common.sampling_fields import FINISH_REASONS
from phalanx_router.api.openai import replies, submission
from phalanx_router.api.openai.bodies import CompletionBody
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import Delta, Token

_DEFAULT_MAX_TOKENS = 16
_FIELD_NAMES = {"max_new_tokens": "max_tokens", "top_logprobs": "logprobs"}
_FIELD_NAMES |= dict.fromkeys(["text", "token_ids", "prompts"], "prompt")


async def complete(exchange: Exchange) -> Response | None:
    return await _answer(exchange, await exchange.read(CompletionBody))


async def invoke(exchange: Exchange, model: LanguageModel, adapter: str) -> Response | None:
    return await _answer(exchange, submission.addressed(await exchange.read(CompletionBody), model, adapter))


async def _answer(exchange: Exchange, body: CompletionBody) -> Response | None:
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = cast(list[str | list[int]], [body.prompt] if is_one else body.prompt)
    request = exchange.request
    await submission.submit(
        request,
        find_model(exchange.registry, body.model)[0],
        body,
        _FIELD_NAMES,
        prompts=prompts,
        max_new_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        best_of=body.best_of,
        top_logprobs=body.logprobs or 0,
        prompt_logprobs=body.echo and body.logprobs is not None,
    )
    head = replies.envelope(request, "cmpl", "text_completion")
    writers = {choice: _Writer(request, choice, body, prompts[choice.valid.prompt_index]) for choice in request.choices}
    if body.stream:
        await replies.stream(
            exchange, body, head, lambda delta: [writers[request.choices[delta.choice]].write(delta.choice, [delta])]
        )
        return None

    await request.finish()
    kept = request.choices
    if len(kept) > body.n * len(prompts):
        kept = [choice for index in range(len(prompts)) for choice in request.ranked(index)[: body.n]]
    choices = await asyncio.to_thread(
        list, (writers[choice].write(index, choice.deltas) for index, choice in enumerate(kept))
    )
    return json_response({**head, "choices": choices, "usage": replies.usage(request)})


class _Writer:
    """Turns a choice's deltas, all at once or in turn, into OpenAI's form."""

    def __init__(
        self, request: GenerationRequest, choice: Choice, body: CompletionBody, prompt: str | list[int]
    ) -> None:
        self._tokenizer, self._choice = request.model.tokenizer, choice
        self._with_logprobs = body.logprobs is not None
        self._unechoed_prompt = prompt if body.echo else None
        self._text_offset = 0

    def write(self, index: int, deltas: Sequence[Delta]) -> Json:
        text = "".join([delta.text for delta in deltas])
        tokens = [delta.token for delta in deltas if delta.token is not None]
        if (prompt := self._unechoed_prompt) is not None:
            self._unechoed_prompt = None
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + text
            tokens = self._choice.prompt_tokens + tokens
        return {
            "index": index,
            "text": text,
            "logprobs": self._logprobs(tokens) if self._with_logprobs else None,
            "finish_reason": FINISH_REASONS[deltas[-1].finish_reason],
        }

    def _logprobs(self, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._text_offset)
            if token.id not in self._tokenizer.special_ids:  # a character is counted at its first byte
                self._text_offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token.id))
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float | None]:
        top: dict[str, float | None] = {}
        for each in (*token.alternatives, token):  # of two that are spelled alike, the likelier stays
            top.setdefault(self._label(each), each.logprob)
        return top

    def _label(self, token: Token) -> str:
        return replies.token_label(self._tokenizer.token_bytes(token.id))
