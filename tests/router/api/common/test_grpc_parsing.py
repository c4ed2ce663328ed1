import grpc
import pytest

from phalanx.internal import kserve_pb2, tfserving_pb2
from phalanx.v1 import generation_pb2
from phalanx_router.api.common import grpc_parsing
from phalanx_router.errors import InvalidRequestError
from phalanx_router.lifecycle.registry import Registry
from phalanx_router.options import RouterOptions
from phalanx_router.serving.protocols import PROTOCOLS
from tests.support.fake_shard import continuation, fake_router, ids_of, start

TOO_MANY = "`request` holds more than 2097152 messages and strings"


async def test_parts_are_counted_at_every_depth_and_numbers_are_not(monkeypatch):
    example = {
        "features": {"feature": {"a": {"int64_list": {"value": range(99)}}, "b": {"bytes_list": {"value": [b""]}}}}
    }
    request = tfserving_pb2.ExamplesRequest(input={"example_list": {"examples": [example] * 3}})
    parts = 2 + 3 * (2 + 4 + 5)
    monkeypatch.setattr(grpc_parsing, "MAX_PARTS", parts)
    assert await grpc_parsing.parse(type(request), request.SerializeToString()) == request
    monkeypatch.setattr(grpc_parsing, "MAX_PARTS", parts - 1)
    with pytest.raises(InvalidRequestError, match="more than 34 messages"):
        await grpc_parsing.parse(type(request), request.SerializeToString())


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("/phalanx.v1.TextGeneration/Generate", generation_pb2.GenerateRequest(stop=[""])),
        ("/inference.GRPCInferenceService/ModelInfer", kserve_pb2.ModelInferRequest(inputs=[{}])),
        ("/inference.GRPCInferenceService/ModelStreamInfer", kserve_pb2.ModelInferRequest(outputs=[{}])),
        ("/tensorflow.serving.PredictionService/MultiInference", tfserving_pb2.MultiInferenceRequest(tasks=[{}])),
    ],
)
async def test_millions_of_empty_parts_are_refused_beside_a_stream(tokenizer_directory, path, part):
    async with fake_router(tokenizer_directory, payload_limit=8 << 20) as router:
        healthy = start(router, [5], 50)
        call = router.channel.unary_unary(path)(part.SerializeToString() * (grpc_parsing.MAX_PARTS + 1))
        assert (await call.code(), await call.details()) == (grpc.StatusCode.INVALID_ARGUMENT, TOO_MANY)
        assert ids_of(await healthy) == continuation([5], 50)


async def test_every_method_names_a_message_that_it_cannot_parse(router):
    for service, methods in PROTOCOLS.grpc_services(Registry(), RouterOptions()).items():
        for name in methods:
            call = router.channel.unary_unary(f"/{service}/{name}")(b"\x0a\x7f")
            assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT, name
            assert "is not a valid protobuf message" in await call.details()
