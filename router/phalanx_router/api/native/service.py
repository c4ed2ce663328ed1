"""The `phalanx.v1.TextGeneration` service."""

import asyncio
from collections.abc import Iterable
from dataclasses import asdict

import grpc

from phalanx import __version__
from phalanx.v1 import generation_pb2 as pb
from phalanx_router import errors
from phalanx_router.api.common.grpc import Context, Methods, method, text_call, write
from phalanx_router.engine.language_model import LanguageModel
from phalanx_router.engine.output_processor import Choice
from phalanx_router.engine.request import GenerationRequest
from phalanx_router.engine.types import (
    ANY_OBJECT,
    MAX_MESSAGES,
    Chat,
    FinishReason,
    GenerationInput,
    Grammar,
    JsonSchema,
    OneOf,
    Prompt,
    Regex,
    Token,
)
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.text.tokenizer import Tokenizer

_FINISH_REASONS = {
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: pb.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: pb.FINISH_REASON_STOP_SEQUENCE,
}
_FILTERS = {"top_k", "top_p", "min_p", "typical_p"}


class TextGenerationService:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.methods: Methods = {
            "Generate": method(self._generate, pb.GenerateRequest),
            "GenerateStream": method(self._stream, pb.GenerateRequest, grpc.unary_stream_rpc_method_handler),
            "Tokenize": method(self._tokenize, pb.TokenizeRequest),
            "Info": method(self._info, pb.InfoRequest),
        }

    async def _generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        with text_call("grpc", context) as call:
            model = self._registry.find(request.model)
            await call.submit(model, _request(request, model, stream=False))
            await call.finish()
            return await asyncio.to_thread(_whole_reply, call)  # with alternatives it can be very large

    async def _stream(self, request: pb.GenerateRequest, context: Context) -> None:
        with text_call("grpc", context) as call:
            model = self._registry.find(request.model)
            await call.submit(model, _request(request, model, stream=True))
            async for deltas in call.stream(lambda: write(context, pb.GenerateStreamResponse())):
                is_last = deltas[-1].finish_reason is not None
                reply = pb.GenerateStreamResponse(
                    text="".join([delta.text for delta in deltas]),
                    tokens=_tokens([delta.token for delta in deltas if delta.token], call.model.tokenizer),
                    summary=await asyncio.to_thread(_summary, call, call.choices[0]) if is_last else None,
                )
                await write(context, reply)

    async def _tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        model = self._registry.find(request.model)
        ids = await model.tokenize(_prompt(request))
        return await asyncio.to_thread(lambda: pb.TokenizeResponse(tokens=_tokens(map(Token, ids), model.tokenizer)))

    async def _info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        return pb.InfoResponse(**asdict(self._registry.find(request.model).info), version=__version__)


def _prompt(request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    if request.HasField("chat"):
        messages = request.chat.messages[: MAX_MESSAGES + 1]  # enough to be refused, without copying millions
        return Chat([{"role": message.role, "content": message.content} for message in messages])
    if isinstance(request, pb.GenerateRequest) and request.HasField("token_ids"):
        return request.token_ids.ids
    return request.text


def _request(request: pb.GenerateRequest, model: LanguageModel, stream: bool) -> GenerationInput:
    given = {field.name: value for field, value in request.sampling.ListFields()}
    return GenerationInput(
        prompts=[_prompt(request)],
        sampling=model.defaults.sampling(given, temperature=1.0 if _FILTERS & given.keys() else 0.0),
        adapter=request.adapter,
        max_new_tokens=request.max_new_tokens if request.HasField("max_new_tokens") else None,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        truncate=request.truncate if request.HasField("truncate") else None,
        best_of=request.best_of or None,
        grammar=_grammar(request.grammar) if request.HasField("grammar") else None,
        top_logprobs=request.top_logprobs,
        prompt_logprobs=request.prompt_logprobs,
        priority=request.priority,
        stream=stream,
    )


def _grammar(grammar: pb.Grammar) -> Grammar:
    if grammar.HasField("json_schema"):
        return JsonSchema(grammar.json_schema)
    if grammar.HasField("regex"):
        return Regex(grammar.regex)
    if grammar.HasField("choices"):
        return OneOf(grammar.choices.values)
    if not grammar.json_object:
        raise errors.InvalidRequestError("grammar", "must set one of its kinds")
    return ANY_OBJECT


def _tokens(tokens: Iterable[Token], tokenizer: Tokenizer) -> list[pb.Token]:
    return [
        pb.Token(
            id=token.id,
            text=tokenizer.token_text(token.id),
            logprob=token.logprob,
            special=token.id in tokenizer.special_ids,
            alternatives=_tokens(token.alternatives, tokenizer) if token.alternatives else None,
        )
        for token in tokens
    ]


def _whole_reply(call: GenerationRequest) -> pb.GenerateResponse:
    best = call.ranked()[0]
    tokens = _tokens(best.tokens, call.model.tokenizer)
    return pb.GenerateResponse(text=best.text, tokens=tokens, summary=_summary(call, best))


def _summary(call: GenerationRequest, choice: Choice) -> pb.Summary:
    assert choice.finish_reason is not None
    timings = call.timings
    return pb.Summary(
        request_id=call.id,
        finish_reason=_FINISH_REASONS[choice.finish_reason],
        seed=choice.seed,
        usage=pb.Usage(**call.usage._asdict()),
        timings=pb.Timings(
            validation_seconds=timings.validate,
            queue_seconds=timings.queue,
            prefill_seconds=timings.prefill,
            decode_seconds=timings.decode,
            total_seconds=timings.total,
        ),
        prompt_tokens=_tokens(choice.prompt_tokens, call.model.tokenizer),
    )
