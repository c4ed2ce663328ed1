"""OpenAI's Completions, with echo and logprobs."""

import asyncio
import codecs
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

from fastapi import Response

from phalanx_router.api.common.exchange import Exchange
from phalanx_router.api.common.http import Json, json_response
from phalanx_router.api.common.model_names import find_model
from phalanx_router.api.common.sampling_fields import FINISH_REASONS
from phalanx_router.api.openai import replies, submission
from phalanx_router.api.openai.bodies import CompletionBody
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.types import Delta, Token
from phalanx_router.text.tokenizer import Tokenizer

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
    request, model = exchange.request, find_model(exchange.registry, body.model)[0]
    max_new_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    await submission.submit(
        request,
        model,
        body,
        _FIELD_NAMES,
        max_new_tokens=max_new_tokens,
        prompts=prompts,
        best_of=body.best_of,
        top_logprobs=body.logprobs or 0,
        prompt_logprobs=body.echo and body.logprobs is not None,
    )
    head = replies.envelope(request, "cmpl", "text_completion")
    echoes = {}
    if body.echo:
        most = submission.kept_prompt_tokens(model, body, max_new_tokens)
        seen = {choice.valid.prompt_index: choice.valid.prompt_ids for choice in request.choices}
        # Of a prompt that is truncated, only what the model saw is echoed.
        echoed = (ids if len(ids) == most else prompts[index] for index, ids in seen.items())
        echoes = await asyncio.to_thread(dict, enumerate(_echo(model.tokenizer, prompt) for prompt in echoed))
    writers = {
        choice: _Writer(model.tokenizer, choice, body.logprobs is not None, echoes.get(choice.valid.prompt_index))
        for choice in request.choices
    }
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


class _TextCursor:
    """Follows tokens' bytes through the text that they decode to. A character is counted at its first byte."""

    def __init__(self, start: int = 0) -> None:
        self._characters, self._decoder = start, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def pass_over(self, raw: bytes) -> int:
        """Returns where the token begins."""
        unfinished, _ = self._decoder.getstate()
        offset = self._characters + bool(unfinished)
        self._characters += len(self._decoder.decode(raw))
        return offset


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # of each token


def _echo(tokenizer: Tokenizer, prompt: str | list[int]) -> _Echo:
    """Only the tokenizer knows which tokens a text spells out: it adds a start token or a space, and normalizes."""
    if isinstance(prompt, str):
        ends = [end for _, (_, end) in tokenizer.encode_with_offsets(prompt)]
        return _Echo(prompt, list(accumulate(ends[:-1], max, initial=0)))
    cursor = _TextCursor()
    return _Echo(tokenizer.decode(prompt), [cursor.pass_over(tokenizer.token_bytes(each)) for each in prompt])


class _Writer:
    """Turns a choice's deltas, all at once or in turn, into OpenAI's form."""

    def __init__(self, tokenizer: Tokenizer, choice: Choice, with_logprobs: bool, echo: _Echo | None) -> None:
        self._tokenizer, self._choice, self._with_logprobs = tokenizer, choice, with_logprobs
        self._unsent_echo = echo
        self._cursor = _TextCursor(len(echo.text) if echo else 0)

    def write(self, index: int, deltas: Sequence[Delta]) -> Json:
        echo, self._unsent_echo = self._unsent_echo, None
        tokens = [delta.token for delta in deltas if delta.token is not None]
        return {
            "index": index,
            "text": "".join([echo.text if echo else "", *(delta.text for delta in deltas)]),
            "logprobs": self._logprobs(tokens, echo) if self._with_logprobs else None,
            "finish_reason": FINISH_REASONS[deltas[-1].finish_reason],
        }

    def _logprobs(self, tokens: list[Token], echo: _Echo | None) -> Json:
        silent, bytes_of = self._tokenizer.special_ids, self._tokenizer.token_bytes  # an answer's text leaves those out
        offsets = [self._cursor.pass_over(b"" if token.id in silent else bytes_of(token.id)) for token in tokens]
        if echo:
            tokens, offsets = self._choice.prompt_tokens + tokens, echo.offsets + offsets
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
