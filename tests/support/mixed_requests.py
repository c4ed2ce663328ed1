"""One request in each protocol, as a good one, a bad one, or one whose caller leaves after the first reply."""

import json
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from phalanx import PhalanxError
from phalanx.internal import jetstream_pb2, kserve_pb2

_OUTCOMES = {200: "ok", 400: "invalid", 422: "invalid", 424: "invalid", 429: "overloaded", 529: "overloaded"}
_OUTCOMES |= {grpc.StatusCode.INVALID_ARGUMENT: "invalid", grpc.StatusCode.RESOURCE_EXHAUSTED: "overloaded"}
_WORDS = ["the", "capital", "of", "France", "is", "Paris,", "and", "sky", "blue", "answer"]
_NUM_SCHEMAS = 8


class Clients(NamedTuple):
    http: Any
    native: Any
    channel: Any


class Asked:
    """What any protocol's request is made of."""

    def __init__(self, kind, rng):
        self.is_bad, self.leaves = kind == "bad", kind == "abandoned"
        self.ids = [rng.randrange(3, 9)] * 40 + rng.choices(range(3, 200), k=rng.randint(1, 60))
        self.text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 8)))
        self.messages = [{"role": "user", "content": self.text}]
        self.tokens = 150 if self.leaves else rng.randint(1, 24)
        self.temperature = -1 if self.is_bad else 0.1 + 0.9 * rng.random()
        self.sampling = {"max_tokens": self.tokens, "temperature": self.temperature}
        self.parameters = {"max_new_tokens": self.tokens, "temperature": self.temperature, "do_sample": True}
        self.schema = {"properties": {"a": {"enum": [rng.randrange(_NUM_SCHEMAS)]}}, "type": "object"}
        self.function = {"name": "f", "parameters": self.schema}
        self.tools = {"tools": [{"type": "function", "function": self.function}]}
        self.tools["tool_choice"] = rng.choice(["auto", "required"])
        self.row = [1.0] * (2 if self.is_bad else 3)


@dataclass(frozen=True)
class HttpWay:
    name: str
    path: str
    body: Callable[[Asked], dict]
    ending: bytes  # only a whole answer has this
    streams: bool = False
    is_tensor: bool = False

    async def send(self, clients, kind, rng):
        async with clients.http.stream("POST", self.path, json=self.body(asked := Asked(kind, rng))) as reply:
            if asked.leaves and reply.is_success:
                return "left"
            content = await reply.aread()
        assert not reply.is_success or self.ending in content, (self.name, content[-300:])
        # DJL Serving's status for overload is 503.
        return "overloaded" if b"WlmCapacityException" in content else _OUTCOMES.get(reply.status_code, content)


@dataclass(frozen=True)
class GrpcWay:
    name: str
    replies: Callable[[Clients, Asked], Any]
    streams: bool = False
    is_tensor: bool = False

    async def send(self, clients, kind, rng):
        try:
            async with aclosing(self.replies(clients, asked := Asked(kind, rng))) as replies:
                async for _ in replies:
                    if asked.leaves:
                        return "left"
        except PhalanxError as error:
            return _OUTCOMES.get(error.code, error)
        except grpc.aio.AioRpcError as error:
            return _OUTCOMES.get(error.code(), error)
        return "ok"


def _native(clients, asked):
    options = {"max_new_tokens": asked.tokens, "temperature": asked.temperature, "ignore_eos": True}
    return clients.native.generate_stream(asked.ids, **options)


def _native_chat(clients, asked):
    tools = asked.tools | {"tools": [asked.function]}
    options = {"max_new_tokens": asked.tokens, "temperature": asked.temperature, **tools}
    return clients.native.generate_stream(asked.messages, **options)


async def _call(clients, path, message):
    call = clients.channel.unary_stream(path)(message.SerializeToString())
    try:
        async for reply in call:
            yield reply
    finally:
        call.cancel()


def _decoding(asked):
    return {"token_content": {"token_ids": asked.ids}, "max_tokens": -1 if asked.is_bad else asked.tokens}


def _jetstream(clients, asked):
    return _call(clients, "/jetstream_proto.Orchestrator/Decode", jetstream_pb2.DecodeRequest(**_decoding(asked)))


def _infer(clients, model, inputs):
    message = kserve_pb2.ModelInferRequest(model_name=model, inputs=inputs)
    return _call(clients, "/inference.GRPCInferenceService/ModelInfer", message)


def _kserve_text(clients, asked):
    texts = {"text_input": asked.text, "sampling_parameters": json.dumps(asked.sampling)}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [text.encode()]}}
        for name, text in texts.items()
    ]
    return _infer(clients, "tiny", inputs)


def _tensor(asked):
    return {"name": "x", "datatype": "FP32", "shape": [1, len(asked.row)]}


def _kserve_tensors(clients, asked):
    return _infer(clients, "scale", [_tensor(asked) | {"contents": {"fp32_contents": asked.row}}])


def _completion(asked):
    return {"prompt": asked.ids, "stream": True, "ignore_eos": True, **asked.sampling}


def _chat(asked):
    return {"messages": asked.messages, **asked.sampling, "logprobs": True, "top_logprobs": 5, "n": 2}


def _chat_with_tools(asked):
    return {"messages": asked.messages, **asked.sampling, **asked.tools, "stream": True}


def _response(asked):
    tools = asked.tools | {"tools": [{"type": "function", **asked.function}]}
    sampling = {"max_output_tokens": asked.tokens, "temperature": asked.temperature}
    return {"model": "tiny", "input": asked.text, "stream": True, **sampling, **tools}


def _message(asked):
    tools = {"tools": [{"name": "f", "input_schema": asked.schema}], "tool_choice": {"type": "any"}}
    return {"model": "tiny", "messages": asked.messages, "stream": True, **asked.sampling, **tools}


def _inputs(asked):
    return {"inputs": asked.text, "parameters": asked.parameters}


WAYS = (
    GrpcWay("native", _native, streams=True),
    GrpcWay("native chat with tools", _native_chat, streams=True),
    GrpcWay("JetStream", _jetstream, streams=True),
    GrpcWay("KServe text", _kserve_text),
    GrpcWay("KServe tensors", _kserve_tensors, is_tensor=True),
    HttpWay("completions", "/v1/completions", _completion, b"[DONE]", streams=True),
    HttpWay("chat", "/v1/chat/completions", _chat, b'"usage"'),
    HttpWay("chat with tools", "/v1/chat/completions", _chat_with_tools, b"[DONE]", streams=True),
    HttpWay("Responses with tools", "/v1/responses", _response, b'"output_tokens"', streams=True),
    HttpWay("Messages with tools", "/v1/messages", _message, b"message_stop", streams=True),
    HttpWay("TGI", "/generate_stream", _inputs, b'"generated_text":"', streams=True),
    HttpWay("DJL", "/predictions/tiny", _inputs, b'"generated_text":"'),
    HttpWay("JetStream over HTTP", "/v1/generate", _decoding, b"streamContent", streams=True),
    HttpWay(
        "KServe text over HTTP",
        "/v2/models/tiny/generate",
        lambda asked: {"text_input": asked.text, "parameters": asked.sampling},
        b"text_output",
    ),
    HttpWay(
        "KServe tensors over HTTP",
        "/v2/models/scale/infer",
        lambda asked: {"inputs": [_tensor(asked) | {"data": asked.row}]},
        b"[2.0,2.0,2.0]",
        is_tensor=True,
    ),
    HttpWay(
        "TF-Serving",
        "/v1/models/scale:predict",
        lambda asked: {"instances": [asked.row]},
        b"[2.0,2.0,2.0]",
        is_tensor=True,
    ),
)
