"""The `phalanx.v1.TextGeneration` service."""

import asyncio
from collections.abc import Iterable
from dataclasses import asdict

import grpc

from phalanx import __version__
from phalanx.internal.sampling_params import FILTERS
from phalanx.v1 import generation_pb2 as pb
from phalanx_router import errors
from phalanx_router.api.common.grpc import Context, Methods, generation_request, method, write
from phalanx_router.engine.language_model import GENERATE, LanguageModel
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

API_NAME = "grpc"
SERVICE = pb.DESCRIPTOR.services_by_name["TextGeneration"].full_name
_FINISH_REASONS = {
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: pb.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: pb.FINISH_REASON_STOP_SEQUENCE,
}


class TextGenerationService:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.methods: Methods = {
            "Generate": method(self._generate, pb.GenerateRequest),
            "GenerateStream": method(self._stream, pb.GenerateRequest, grpc.unary_stream_rpc_method_handler),
            "Tokenize": method(self._tokenize, pb.TokenizeRequest),
            "Info": method(self._info, pb.InfoRequest),
        }

    async def _generate(self, message: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        with generation_request(API_NAME, context) as request:
            model = self._registry.find(GENERATE, message.model)
            await request.submit(model, _translate(message, model, stream=False))
            await request.finish()
            return await asyncio.to_thread(_whole_reply, request)  # with alternatives it can be very large

    async def _stream(self, message: pb.GenerateRequest, context: Context) -> None:
        with generation_request(API_NAME, context) as request:
            model = self._registry.find(GENERATE, message.model)
            await request.submit(model, _translate(message, model, stream=True))
            async for deltas in request.stream(lambda: write(context, pb.GenerateStreamResponse())):
                is_last = deltas[-1].finish_reason is not None
                reply = pb.GenerateStreamResponse(
                    text="".join([delta.text for delta in deltas]),
                    tokens=_tokens([delta.token for delta in deltas if delta.token], request.model.tokenizer),
                    summary=await asyncio.to_thread(_summary, request, request.choices[0]) if is_last else None,
                )
                await write(context, reply)

    async def _tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        model = self._registry.find(GENERATE, message.model)
        ids = await model.tokenize(_prompt(message))
        return await asyncio.to_thread(lambda: pb.TokenizeResponse(tokens=_tokens(map(Token, ids), model.tokenizer)))

    async def _info(self, message: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        return pb.InfoResponse(**asdict(self._registry.find(GENERATE, message.model).info), version=__version__)


def _prompt(message: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    if message.HasField("chat"):
        messages = message.chat.messages[: MAX_MESSAGES + 1]  # enough to be refused, without copying millions
        return Chat([{"role": each.role, "content": each.content} for each in messages])
    if isinstance(message, pb.GenerateRequest) and message.HasField("token_ids"):
        return message.token_ids.ids
    return message.text


def _translate(message: pb.GenerateRequest, model: LanguageModel, stream: bool) -> GenerationInput:
    given = {field.name: value for field, value in message.sampling.ListFields()}
    return GenerationInput(
        prompts=[_prompt(message)],
        sampling=model.defaults.sampling(given, temperature=1.0 if FILTERS & given.keys() else 0.0),
        adapter=message.adapter,
        max_new_tokens=message.max_new_tokens if message.HasField("max_new_tokens") else None,
        stop=message.stop,
        stop_token_ids=message.stop_token_ids,
        ignore_eos=message.ignore_eos,
        truncate=message.truncate if message.HasField("truncate") else None,
        best_of=message.best_of or None,
        grammar=_grammar(message.grammar) if message.HasField("grammar") else None,
        top_logprobs=message.top_logprobs,
        prompt_logprobs=message.prompt_logprobs,
        priority=message.priority,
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


def _whole_reply(request: GenerationRequest) -> pb.GenerateResponse:
    best = request.ranked()[0]
    tokens = _tokens(best.tokens, request.model.tokenizer)
    return pb.GenerateResponse(text=best.text, tokens=tokens, summary=_summary(request, best))


def _summary(request: GenerationRequest, choice: Choice) -> pb.Summary:
    assert choice.finish_reason is not None
    timings = request.timings
    return pb.Summary(
        request_id=request.id,
        finish_reason=_FINISH_REASONS[choice.finish_reason],
        seed=choice.seed,
        usage=pb.Usage(**request.usage._asdict()),
        timings=pb.Timings(
            validation_seconds=timings.validate,
            queue_seconds=timings.queue,
            prefill_seconds=timings.prefill,
            decode_seconds=timings.decode,
            total_seconds=timings.total,
        ),
        prompt_tokens=_tokens(choice.prompt_tokens, request.model.tokenizer),
    )
