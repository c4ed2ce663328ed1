"""Blocking and async clients for the gRPC API. Replies are the messages of generation.proto and encoding.proto."""

import re
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Self, Unpack, cast

import grpc

from phalanx._encoding import (
    ClassifyOptions,
    EmbedOptions,
    RerankOptions,
    Texts,
    TextsOrPairs,
    classify_request,
    embed_request,
    rerank_request,
)
from phalanx._errors import translated_errors
from phalanx._requests import (
    ChatOptions,
    Conversation,
    GenerateOptions,
    Metadata,
    Prompt,
    generate_call,
    tokenize_request,
)
from phalanx.v1 import generation_pb2 as pb
from phalanx.v1.encoding_pb2 import ClassifyResponse, EmbedResponse, RerankResponse
from phalanx.v1.encoding_pb2_grpc import TextEncodingStub
from phalanx.v1.generation_pb2_grpc import TextGenerationStub

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A prompt is text, token ids, or chat messages, among which may be the `message` of an earlier reply.

    `address` is the gRPC port's, as HOST:PORT or as a URL, where https:// means TLS.
    One client may be shared between threads. For TLS, pass `grpc.ssl_channel_credentials(...)`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._channel: grpc.Channel = _open(grpc, address, credentials)
        self._metadata = _authorization(api_key)
        self._stub, self._encoding = TextGenerationStub(self._channel), TextEncodingStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateResponse:
        with translated_errors():
            return cast(pb.GenerateResponse, self._stub.Generate(**generate_call(prompt, options, self._metadata)))

    def generate_stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Generator[pb.GenerateStreamResponse, None, None]:
        """Closing the generator cancels the request."""
        with _streaming(self._stub.GenerateStream(**generate_call(prompt, options, self._metadata))) as replies:
            yield from filter(_has_content, replies)

    def tokenize(
        self,
        prompt: str | Conversation,
        *,
        model: str = "",
        add_special_tokens: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[pb.Token]:
        request = tokenize_request(prompt, model, add_special_tokens, options)
        with translated_errors():
            return list(self._stub.Tokenize(request, metadata=self._metadata).tokens)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        with translated_errors():
            return cast(str, self._stub.Detokenize(request, metadata=self._metadata).text)

    def embed(self, texts: Texts, **options: Unpack[EmbedOptions]) -> EmbedResponse:
        request = embed_request(texts, options)
        with translated_errors():
            return cast(
                EmbedResponse, self._encoding.Embed(request, timeout=options.get("timeout"), metadata=self._metadata)
            )

    def rerank(self, query: str, documents: Texts, **options: Unpack[RerankOptions]) -> RerankResponse:
        request = rerank_request(query, documents, options)
        with translated_errors():
            return cast(
                RerankResponse, self._encoding.Rerank(request, timeout=options.get("timeout"), metadata=self._metadata)
            )

    def classify(self, inputs: TextsOrPairs, **options: Unpack[ClassifyOptions]) -> ClassifyResponse:
        request = classify_request(inputs, options)
        with translated_errors():
            return cast(
                ClassifyResponse,
                self._encoding.Classify(request, timeout=options.get("timeout"), metadata=self._metadata),
            )

    def info(self, *, model: str = "") -> pb.InfoResponse:
        with translated_errors():
            return cast(pb.InfoResponse, self._stub.Info(pb.InfoRequest(model=model), metadata=self._metadata))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """Client, for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._channel: grpc.aio.Channel = _open(grpc.aio, address, credentials)
        self._metadata = _authorization(api_key)
        self._stub, self._encoding = TextGenerationStub(self._channel), TextEncodingStub(self._channel)

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateResponse:
        with translated_errors():
            return cast(
                pb.GenerateResponse, await self._stub.Generate(**generate_call(prompt, options, self._metadata))
            )

    async def generate_stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        """Closing the generator, or cancelling the task that reads it, cancels the request."""
        with _streaming(self._stub.GenerateStream(**generate_call(prompt, options, self._metadata))) as replies:
            async for reply in replies:
                if _has_content(reply):
                    yield reply

    async def tokenize(
        self,
        prompt: str | Conversation,
        *,
        model: str = "",
        add_special_tokens: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[pb.Token]:
        request = tokenize_request(prompt, model, add_special_tokens, options)
        with translated_errors():
            return list((await self._stub.Tokenize(request, metadata=self._metadata)).tokens)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        with translated_errors():
            return cast(str, (await self._stub.Detokenize(request, metadata=self._metadata)).text)

    async def embed(self, texts: Texts, **options: Unpack[EmbedOptions]) -> EmbedResponse:
        request = embed_request(texts, options)
        with translated_errors():
            return cast(
                EmbedResponse,
                await self._encoding.Embed(request, timeout=options.get("timeout"), metadata=self._metadata),
            )

    async def rerank(self, query: str, documents: Texts, **options: Unpack[RerankOptions]) -> RerankResponse:
        request = rerank_request(query, documents, options)
        with translated_errors():
            return cast(
                RerankResponse,
                await self._encoding.Rerank(request, timeout=options.get("timeout"), metadata=self._metadata),
            )

    async def classify(self, inputs: TextsOrPairs, **options: Unpack[ClassifyOptions]) -> ClassifyResponse:
        request = classify_request(inputs, options)
        with translated_errors():
            return cast(
                ClassifyResponse,
                await self._encoding.Classify(request, timeout=options.get("timeout"), metadata=self._metadata),
            )

    async def info(self, *, model: str = "") -> pb.InfoResponse:
        with translated_errors():
            return cast(pb.InfoResponse, await self._stub.Info(pb.InfoRequest(model=model), metadata=self._metadata))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _open(api: ModuleType, address: str, credentials: grpc.ChannelCredentials | None) -> Any:
    if url := re.fullmatch(r"(?:http|grpc)(s?)://([^/]*?)(:\d+)?(?:/.*)?", address, re.IGNORECASE):
        address = url[2] + (url[3] or (":443" if url[1] else ":80"))
        credentials = credentials or (grpc.ssl_channel_credentials() if url[1] else None)
    is_local = address.startswith(("127.", "localhost:", "[::1]:"))
    # A long prompt's logprobs pass gRPC's default of 4 MiB.
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", int(not is_local))]
    return api.secure_channel(address, credentials, options) if credentials else api.insecure_channel(address, options)


def _authorization(api_key: str | None) -> Metadata:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def _has_content(reply: pb.GenerateStreamResponse) -> bool:
    """The others are keep-alives."""
    return bool(reply.tokens) or reply.HasField("summary")


@contextmanager
def _streaming(call: Any) -> Iterator[Any]:
    try:
        with translated_errors():
            yield call
    finally:
        call.cancel()
