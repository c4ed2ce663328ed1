"""What follows from a protocol's descriptor."""

import grpc
import httpx
import pytest
from fastapi import APIRouter, Request
from prometheus_client import CollectorRegistry, Gauge
from pydantic import BaseModel

from phalanx.v1 import generation_pb2 as pb
from phalanx_router.api.common.error_format import ErrorFormat
from phalanx_router.api.common.exchange import Exchange
from phalanx_router.api.common.grpc import method
from phalanx_router.api.common.http import json_response, takes
from phalanx_router.api.common.protocol import ApiProtocol, Protocols
from phalanx_router.errors import UnknownModelError
from phalanx_router.serving import http_app, listeners
from phalanx_router.serving.protocols import PROTOCOLS
from tests.support.fake_shard import fake_router


class EchoBody(BaseModel):
    echo: str


def echo_protocol():
    router, collector = APIRouter(), CollectorRegistry()
    Gauge("echo_gauge", "Nothing.", registry=collector)

    async def answer(exchange, *_):
        return json_response((await exchange.read(EchoBody)).echo)

    @router.post("/v1/echo", openapi_extra=takes(EchoBody))
    async def echo(raw_request: Request):
        return Exchange(raw_request, answer)

    @router.get("/v1/unclaimed")
    async def fail():
        raise UnknownModelError("none")

    async def info(message, context):
        return pb.InfoResponse()

    return ApiProtocol(
        name="echo",
        router=router,
        bodies=(EchoBody,),
        errors=ErrorFormat(
            lambda _: json_response("refused", 418), no_route=lambda _: {"lost": 1}, no_key=lambda _: {"who": 1}
        ),
        claimed_paths="/v1/echo.*",
        open_paths=("/v1/unclaimed",),
        grpc_services=lambda *_: {"Echo": dict.fromkeys(["Open", "Closed"], method(info, pb.InfoRequest))},
        open_methods=("/Echo/Open",),
        collectors=(collector,),
        body_handlers={"echo": answer},
        model_fields=lambda registry, name: {"echo": name},
    )


async def test_a_new_protocol_needs_only_its_descriptor(tokenizer_directory, monkeypatch):
    for module in (http_app, listeners):
        monkeypatch.setattr(module, "PROTOCOLS", Protocols(echo_protocol(), *PROTOCOLS))
    async with fake_router(tokenizer_directory, api_key=["k"]) as router:
        http = router.http
        for path in ("/v1/echo", "/invocations"):
            assert (await http.post(path, json={"echo": "hi"})).json() == "hi"
        assert (await http.post("/v1/echo", json={})).status_code == 418
        assert (await http.get("/v1/echo")).json() == (await http.get("/v1/echo/more")).json() == {"lost": 1}
        async with httpx.AsyncClient(base_url=http.base_url) as keyless:
            assert (await keyless.post("/v1/echo")).json() == {"who": 1}
            assert (await keyless.get("/v1/unclaimed")).json() == "refused"
        codes = [await router.channel.unary_unary(f"/Echo/{name}")(b"").code() for name in ("Open", "Closed")]
        assert codes == [grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED]
        assert (await http.get("/v1/models/fake")).json().items() >= {"id": "fake", "echo": "fake"}.items()
        assert "EchoBody" in (await http.get("/api-doc/openapi.json")).json()["components"]["schemas"]
        metrics = (await http.get("/metrics")).text
        assert "echo_gauge 0" in metrics and 'phalanx_requests_received_total{api="echo"}' in metrics


@pytest.mark.parametrize(
    ("method", "path", "status", "keys"),
    [
        ("GET", "/nowhere", 404, {"error", "error_type"}),
        ("GET", "/v1/nowhere", 404, {"message", "type", "param", "code"}),
        ("GET", "/v1/generate", 405, {"message", "type", "param", "code"}),
        ("GET", "/v1/models/other", 404, {"message", "type", "param", "code"}),
        ("GET", "/v1/models/other:predict", 404, {"error"}),
        ("GET", "/v1/models/other/metadata", 404, {"error"}),
        ("DELETE", "/v1/models/other:predict", 405, {"error", "error_type"}),
        ("GET", "/v2/models/other", 404, {"error"}),
        ("GET", "/models/other", 404, {"code", "type", "message", "error"}),
    ],
)
async def test_whose_error_a_path_gets(router, method, path, status, keys):
    reply = await router.http.request(method, path)
    body = reply.json()
    assert (reply.status_code, set(body["error"] if isinstance(body["error"], dict) else body)) == (status, keys)
