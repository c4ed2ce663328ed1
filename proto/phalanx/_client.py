"""Blocking and async clients for the gRPC API. Replies are the messages of generation.proto."""

import json
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Self, TypedDict, Unpack, cast

import grpc

from phalanx.v1 import generation_pb2 as pb
from phalanx.v1.generation_pb2_grpc import TextGenerationStub

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[int] | Sequence[Message]
Metadata = tuple[tuple[str, str], ...]


class GenerateOptions(TypedDict, total=False):
    """The fields of GenerateRequest, Sampling and Grammar, which generation.proto describes, and two for the call."""

    model: str
    adapter: str
    max_new_tokens: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    truncate: int | None
    best_of: int
    top_logprobs: int
    prompt_logprobs: bool
    priority: int
    json_schema: Mapping[str, Any] | str  # these four are the kinds of grammar
    json_object: bool
    regex: str
    choices: Sequence[str]
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    watermark: bool
    timeout: float | None  # seconds for the whole call
    metadata: Mapping[str, str]  # such as a traceparent


class PhalanxError(Exception):
    """A call failed. generation.proto lists the codes."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Client:
    """A prompt is text, token ids, or chat messages. One client may be shared between threads.

    For TLS, pass `grpc.ssl_channel_credentials(...)`.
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
        self._stub = TextGenerationStub(self._channel)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateResponse:
        with _translated_errors():
            return cast(pb.GenerateResponse, self._stub.Generate(**_call(prompt, options, self._metadata)))

    def generate_stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Generator[pb.GenerateStreamResponse, None, None]:
        """Closing the generator cancels the request."""
        with _streaming(self._stub.GenerateStream(**_call(prompt, options, self._metadata))) as replies:
            yield from filter(_has_content, replies)

    def tokenize(self, prompt: str | Sequence[Message], *, model: str = "") -> list[pb.Token]:
        with _translated_errors():
            return list(
                self._stub.Tokenize(pb.TokenizeRequest(model=model, **_input(prompt)), metadata=self._metadata).tokens
            )

    def info(self, *, model: str = "") -> pb.InfoResponse:
        with _translated_errors():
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
        self._stub = TextGenerationStub(self._channel)

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateResponse:
        with _translated_errors():
            return cast(pb.GenerateResponse, await self._stub.Generate(**_call(prompt, options, self._metadata)))

    async def generate_stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        """Closing the generator, or cancelling the task that reads it, cancels the request."""
        with _streaming(self._stub.GenerateStream(**_call(prompt, options, self._metadata))) as replies:
            async for reply in replies:
                if _has_content(reply):
                    yield reply

    async def tokenize(self, prompt: str | Sequence[Message], *, model: str = "") -> list[pb.Token]:
        with _translated_errors():
            return list(
                (
                    await self._stub.Tokenize(
                        pb.TokenizeRequest(model=model, **_input(prompt)), metadata=self._metadata
                    )
                ).tokens
            )

    async def info(self, *, model: str = "") -> pb.InfoResponse:
        with _translated_errors():
            return cast(pb.InfoResponse, await self._stub.Info(pb.InfoRequest(model=model), metadata=self._metadata))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _open(api: ModuleType, address: str, credentials: grpc.ChannelCredentials | None) -> Any:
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
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise PhalanxError(error.code(), error.details() or "") from error


@contextmanager
def _streaming(call: Any) -> Iterator[Any]:
    try:
        with _translated_errors():
            yield call
    finally:
        call.cancel()


def _input(prompt: Sequence[Any]) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"chat": pb.Chat(messages=prompt)}
    return {"token_ids": pb.TokenIds(ids=prompt)}


def _call(prompt: Prompt, options: GenerateOptions, authorization: Metadata) -> dict[str, Any]:
    """The keyword arguments of the stub's method."""
    if unknown := options.keys() - GenerateOptions.__optional_keys__:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    fields: dict[str, Any] = dict(options)
    timeout, metadata = fields.pop("timeout", None), tuple(fields.pop("metadata", {}).items())
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    sampling = {name: fields.pop(name) for name in fields.keys() & set(pb.Sampling.DESCRIPTOR.fields_by_name)}
    grammar = _grammar({name: fields.pop(name, None) for name in pb.Grammar.DESCRIPTOR.fields_by_name})
    request = pb.GenerateRequest(**_input(prompt), sampling=pb.Sampling(**sampling), grammar=grammar, **fields)
    return {"request": request, "timeout": timeout, "metadata": authorization + metadata}


def _grammar(kinds: dict[str, Any]) -> pb.Grammar | None:
    given = {name: value for name, value in kinds.items() if value is not None and value is not False}
    if len(given) > 1:
        raise TypeError(f"only one of {', '.join(given)} may be given")
    if isinstance(given.get("json_schema"), Mapping):
        given["json_schema"] = json.dumps(given["json_schema"])
    if "choices" in given:
        given["choices"] = pb.Choices(values=given["choices"])
    return pb.Grammar(**given) if given else None
