import asyncio
import gzip
import json
import struct
import zlib

import grpc
import pytest

from phalanx.internal import kserve_pb2 as pb
from tests.support.fake_shard import eventually, fake_router, last_admission, total
from tests.support.http import events_of

SERVICE, MODEL = "/inference.GRPCInferenceService", "/v2/models/fake"
TEXT_INPUT = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
ANSWER = "the sky is 🤗"


def element(text):
    return struct.pack("<I", len(text.encode())) + text.encode()


def request(text="sky", sampling=None, fields=None, **flags):
    """With typed contents."""
    texts = {"text_input": text} | ({"sampling_parameters": json.dumps(sampling)} if sampling is not None else {})
    contents = [(name, "BYTES", {"bytes_contents": [value.encode()]}) for name, value in texts.items()]
    contents += [(name, "BOOL", {"bool_contents": [value]}) for name, value in flags.items()]
    inputs = [{"name": name, "datatype": kind, "shape": [1], "contents": value} for name, kind, value in contents]
    return pb.ModelInferRequest(**{"model_name": "fake", "inputs": inputs} | (fields or {}))


def raw_request(raw, **changes):
    return pb.ModelInferRequest(model_name="fake", inputs=[TEXT_INPUT | changes], raw_input_contents=[raw])


async def ask(router, method, message, kind):
    return kind.FromString(await router.channel.unary_unary(f"{SERVICE}/{method}")(message.SerializeToString()))


def infer(router, message):
    return ask(router, "ModelInfer", message, pb.ModelInferResponse)


def open_stream(router, requests=None):
    coders = pb.ModelInferRequest.SerializeToString, pb.ModelStreamInferResponse.FromString
    return router.channel.stream_stream(f"{SERVICE}/ModelStreamInfer", *coders)(requests)


def text_of(response):
    return response.raw_output_contents[0][4:].decode()


def is_final(reply):
    return reply.infer_response.parameters["triton_final_response"].bool_param


async def test_raw_and_typed_contents_and_every_output(router):
    router.say(ANSWER)
    count, prompt_count = len(router.shard.script), len(router.model.tokenizer.encode("sky"))
    assert text_of(await infer(router, raw_request(element("sky")))) == "sky" + ANSWER

    names = ["finish_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens"]
    flags = {f"return_{name}": True for name in names}
    reply = await infer(router, request("sky", {"n": 2}, {"id": "7"}, exclude_input_in_output=True, **flags))
    assert (reply.id, reply.model_name, reply.model_version) == ("7", "fake", "1")
    outputs = zip(reply.outputs, reply.raw_output_contents, strict=True)
    assert [(output.name, output.datatype, output.shape, raw) for output, raw in outputs] == [
        ("text_output", "BYTES", [2], element(ANSWER) * 2),
        ("finish_reason", "BYTES", [2], element("stop") * 2),
        ("cumulative_logprob", "FP32", [2], struct.pack("<2f", -count, -count)),
        ("num_input_tokens", "UINT32", [1], struct.pack("<I", prompt_count)),
        ("num_output_tokens", "UINT32", [2], struct.pack("<2I", count, count)),
    ]
    reply = await infer(router, request("sky", {"max_tokens": 1}, {"outputs": [{"name": "finish_reason"}]}))
    assert reply.raw_output_contents == [element("length")]


async def test_sampling_parameters_may_be_strings_and_go_before_the_requests(router):
    parameters = {"temperature": {"double_param": 2}, "top_k": {"string_param": "5"}, "seed": {"int64_param": 0}}
    await infer(router, request("sky", {"temperature": "0.5", "max_tokens": "2"}, {"parameters": parameters}))
    sampling = last_admission(router).sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0.5, 5, 0)
    await infer(router, request("sky", {"structured_outputs": '{"choice": ["blue"]}'}))
    assert "blue" in last_admission(router).sampling.grammar


async def test_bad_requests_name_their_field_and_harm_nobody(router):
    healthy = asyncio.create_task(router.client.generate([5], max_new_tokens=300))
    twice, mixed, uneven = request(), request(), raw_request(element("a"))
    twice.inputs.append(twice.inputs[0])
    mixed.raw_input_contents.append(element("a"))
    uneven.raw_input_contents.append(b"")
    many = {str(number): {"bool_param": True} for number in range(101)}
    for message, name in [
        *((raw_request(raw), "text_input") for raw in (b"", b"sky", b"\xff" * 8, element("a") * 2, element(""))),
        (raw_request(b"\1\0\0\0\xff"), "text_input"),
        *((raw_request(element("a"), shape=shape), "text_input") for shape in ([], [1, 1], [-1], [2**62])),
        *((raw_request(b"\1", datatype=datatype), "text_input") for datatype in ("BOOL", "FP8")),
        (raw_request(element("a"), parameters={"shared_memory_region": {"string_param": "a"}}), "text_input"),
        (raw_request(element("a"), name="image" * 10_000), "inputs"),
        (request(fields={"inputs": [TEXT_INPUT]}), "text_input"),
        (request(fields={"inputs": []}), "inputs"),
        (twice, "inputs"),
        (mixed, "text_input"),
        (uneven, "raw_input_contents"),
        (request(fields={"outputs": [{"name": "logits"}]}), "outputs"),
        (request(fields={"parameters": {"sequence_id": {"int64_param": 1}}}), "sequence_id"),
        (request(fields={"parameters": many}), "parameters"),
        (request(stream=True), "stream"),
        (request("sky", [1]), "sampling_parameters"),
        (request("sky", {"stop": [[]] * 600_000}), "sampling_parameters"),
        (request("sky", {"stop": "\ud83d"}), "sampling_parameters"),
        *((request("sky", {"temperature": value}), "temperature") for value in ("nan", "hot", 1e999)),
        (request("sky", {"max_tokens": 1024}), "max_tokens"),
        (request("sky", {"n": 1_000_000}), "n"),
        (request("sky", {"structured_outputs": "{"}), "structured_outputs"),
        (request("sky", {"lora_name": "other"}), "lora_name"),
        (request("sky", {"bad_words": ["a"]}), "bad_words"),
        (request("sky", {"use_beam_search": True}), "use_beam_search"),
    ]:
        with pytest.raises(grpc.RpcError, match=f'(?s)INVALID_ARGUMENT.*details = "`{name}` '):
            await infer(router, message)
    assert len((await healthy).tokens) == 300
    assert sum(len(step.admitted) for step in router.shard.steps) == 1 + router.shard.probes


async def test_one_stream_carries_requests_side_by_side(router):
    router.say(ANSWER)
    router.shard.gate.clear()
    closing = {"triton_enable_empty_final_response": {"bool_param": True}}
    requests = [
        request(fields={"id": "pieces"}, stream=True),
        request(fields={"id": "bad", "model_name": "other"}),
        request(fields={"id": "whole"}),
        request(fields={"id": "closed", "parameters": closing}, stream=True),
    ]
    stream, replies = open_stream(router, requests), {message.id: [] for message in requests}
    await eventually(lambda: len(router.scheduler.running) + len(router.scheduler.waiting) == 3)
    router.shard.gate.set()
    async for reply in stream:
        replies[reply.infer_response.id].append(reply)
    for each in replies.values():
        assert [is_final(reply) for reply in each] == [False] * (len(each) - 1) + [True]
    assert [reply.error_message[:13] for reply in replies["bad"]] == ["no such model"]
    assert [text_of(reply.infer_response) for reply in replies["whole"]] == ["sky" + ANSWER]
    assert not replies["closed"].pop().infer_response.outputs
    for name in ("pieces", "closed"):
        assert "".join(text_of(reply.infer_response) for reply in replies[name]) == ANSWER


async def test_a_stream_with_more_requests_than_permits_waits(tokenizer_directory):
    async with fake_router(tokenizer_directory, max_concurrent_requests=2) as router:
        replies = [reply async for reply in open_stream(router, [request("sky", {"max_tokens": 2})] * 20)]
        assert [(reply.error_message, is_final(reply)) for reply in replies] == [("", True)] * 20


async def test_keep_alives_and_leaving_a_stream(router, monkeypatch):
    monkeypatch.setattr("phalanx_router.engine.request.KEEP_ALIVE_SECONDS", 0.005)
    router.say(ANSWER)
    router.shard.last_step = len(router.shard.steps) + 2
    stream = open_stream(router)
    await stream.write(request(fields={"id": "begun"}, stream=True))
    assert text_of((await stream.read()).infer_response)
    await stream.write(request(fields={"id": "waiting"}, stream=True))
    for _ in range(10):
        reply = await stream.read()
        assert (reply.infer_response.id, text_of(reply.infer_response), is_final(reply)) == ("begun", "", False)
    stream.cancel()
    await eventually(lambda: not router.scheduler.has_work)
    await router.registry.drain()


async def test_a_reader_that_stalls_loses_all_its_requests(router, monkeypatch):
    monkeypatch.setattr("phalanx_router.engine.request.KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr("phalanx_router.engine.request.STALL_SECONDS", 0.1)
    # Every response repeats the id, so these soon fill the connection.
    long = request("sky", {"max_tokens": 1000}, {"id": "x" * 3_000_000}, stream=True)
    received = total("phalanx_requests_received_total")
    stream = open_stream(router, [long, long])
    await eventually(lambda: total("phalanx_requests_received_total") == received + 2)
    await router.registry.drain()
    assert not router.scheduler.has_work
    with pytest.raises(grpc.RpcError, match="stopped reading"):
        async for reply in stream:
            assert not is_final(reply)


async def test_names_versions_adapters_and_readiness(tokenizer_directory):
    async with fake_router(tokenizer_directory, served_model_name="org/base", adapters=["a", "b"]) as router:

        async def is_ready(name, version=""):
            reply = await ask(router, "ModelReady", pb.ModelRequest(name=name, version=version), pb.ProbeResponse)
            path = f"/v2/models/{name}{version and '/versions/' + version}/ready"
            return reply.is_good, (await router.http.get(path)).status_code

        assert [await is_ready(*model) for model in (["org/base"], ["org/base", "1"], ["b", "1"])] == [(True, 200)] * 3
        assert [await is_ready(*model) for model in (["other"], [""], ["b", "2"])] == [(False, 404)] * 3
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            await ask(router, "ModelConfig", pb.ModelRequest(name="other"), pb.ModelConfigResponse)
        assert (await router.http.get("/v2/models/other/config")).json()["error"].startswith("no such model")

        for name, extra, adapter in (("org/base/versions/1", {}, 0), ("b", {}, 2), ("fake", {"lora_name": "a"}, 1)):
            reply = await router.http.post(f"/v2/models/{name}/generate", json={"text_input": "sky", **extra})
            assert reply.json()["model_name"] == name.removesuffix("/versions/1")
            assert last_admission(router).adapter == adapter
        reply = await router.http.post("/v2/models/b/generate", json={"text_input": "sky", "lora_name": "a"})
        assert reply.status_code == 400

        await router.registry.drain()
        assert await is_ready("b") == (False, 503)
        for probe, is_good in (("Live", True), ("Ready", False)):
            assert (await ask(router, f"Server{probe}", pb.ServerRequest(), pb.ProbeResponse)).is_good == is_good
            assert (await router.http.get(f"/v2/health/{probe.lower()}")).is_success == is_good


async def test_generate_and_generate_stream(router):
    router.say(ANSWER)
    head = {"model_name": "fake", "model_version": "1"}
    body = {"text_input": "sky", "id": "7", "parameters": {"stream": False, "temperature": 0}}
    whole = {"id": "7", **head, "text_output": "sky" + ANSWER}
    assert (await router.http.post(f"{MODEL}/generate", json=body)).json() == whole
    assert events_of(await router.http.post(f"{MODEL}/generate_stream", json=body)) == [whole]

    body = {
        "text_input": "sky",
        "stream": True,
        "return_finish_reason": True,
        "bad_words": "",
        "stop_words": ["", "is"],
    }
    events = events_of(await router.http.post(f"{MODEL}/generate_stream", json=body))
    assert "".join(event["text_output"] for event in events) == "the sky "
    assert [event["finish_reason"] for event in events] == ["None"] * (len(events) - 1) + ["stop"]

    body = {"text_input": "sky", "exclude_input_in_output": True, "sampling_parameters": '{"n": 2}'}
    assert (await router.http.post(f"{MODEL}/generate", json=body)).json() == {**head, "text_output": [ANSWER] * 2}

    router.shard.poison = router.model.tokenizer.encode("sky")[0]
    assert (await router.http.post(f"{MODEL}/generate", json=body)).status_code == 500
    [event] = events_of(await router.http.post(f"{MODEL}/generate_stream", json=body))
    assert "not finite" in event["error"]


def binary_body(raw, size, **fields):
    described = json.dumps({"inputs": [TEXT_INPUT | {"parameters": {"binary_data_size": size}}], **fields}).encode()
    return described + raw, {"inference-header-content-length": str(len(described))}


async def test_infer_mixes_json_and_binary_tensors(router):
    router.say(ANSWER)
    reply = await router.http.post(f"{MODEL}/infer", json={"inputs": [TEXT_INPUT | {"data": ["sky"]}]})
    text_output = {"name": "text_output", "datatype": "BYTES", "shape": [1]}
    assert reply.json()["outputs"] == [text_output | {"data": ["sky" + ANSWER]}]

    outputs = [{"name": "finish_reason", "parameters": {"binary_data": False}}, {"name": "text_output"}]
    content, headers = binary_body(element("sky"), 7, outputs=outputs, parameters={"binary_data_output": True})
    for encoding, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        encodings = {"content-encoding": encoding, "accept-encoding": encoding}
        reply = await router.http.post(f"{MODEL}/infer", content=compress(content), headers=headers | encodings)
        length, raw = int(reply.headers["inference-header-content-length"]), element("sky" + ANSWER)
        reason, text = json.loads(reply.content[:length])["outputs"]
        assert (reason["data"], text) == (["stop"], text_output | {"parameters": {"binary_data_size": len(raw)}})
        assert (reply.content[length:], reply.headers["content-encoding"]) == (raw, encoding)


async def test_bad_http_bodies_are_refused_by_name(router):
    def plain(changes, **fields):
        return json.dumps({"inputs": [TEXT_INPUT | changes], **fields}).encode(), {}

    good, gzipped = plain({"data": ["sky"]})[0], {"content-encoding": "gzip"}
    length = "Inference-Header-Content-Length"
    for (content, headers), name in [
        *((plain({"data": data}), "text_input") for data in (None, [], [1], ["a", "b"], [["a"]])),
        (plain({"data": ["a"], "shape": [2**70]}), "text_input"),
        (plain({"data": ["a"]}, parameters={"binary_data_output": "no"}), "binary_data_output"),
        (
            plain({"data": ["a"], "parameters": {"shared_memory_region": "a"}}),
            "inputs.0.parameters.shared_memory_region",
        ),
        *((binary_body(element("sky"), size), "binary_data_size") for size in (6, 2**62)),
        (binary_body(b"", -1), "inputs.0.parameters.binary_data_size"),
        *(((good, {length: value}), length) for value in ("-1", "many", "9999", "9" * 5000)),
        ((good, {"content-encoding": "br"}), "Content-Encoding"),
        *(((content, gzipped), "body") for content in (good, gzip.compress(good)[:-4], gzip.compress(good) * 2)),
    ]:
        reply = await router.http.post(f"{MODEL}/infer", content=content, headers=headers)
        assert (reply.status_code, reply.json()["error"].split("`")[1]) == (400, name)
    bomb = gzip.compress(b" " * 5_000_000)
    assert (await router.http.post(f"{MODEL}/infer", content=bomb, headers=gzipped)).status_code == 413


@pytest.mark.parametrize("shape", [[1], [1, 1]])
async def test_mlservers_content_type(router, shape):
    router.say(ANSWER)

    def asking(spell, of_tensor="str", of_request="pd"):
        parameters = {"parameters": {"content_type": spell(of_tensor)}}
        inputs, outputs = [TEXT_INPUT | parameters | {"shape": shape}], [{"name": "text_output"} | parameters]
        return {"inputs": inputs, "outputs": outputs, "parameters": {"content_type": spell(of_request)}}

    def over_grpc(**kinds):
        fields = asking(lambda kind: {"string_param": kind}, **kinds)
        return infer(router, pb.ModelInferRequest(model_name="fake", raw_input_contents=[element("sky")], **fields))

    def over_http(**kinds):
        body = asking(str, **kinds)
        body["inputs"][0]["data"] = ["sky"]
        return router.http.post(f"{MODEL}/infer", json=body)

    assert [text_of(await over_grpc())] == (await over_http()).json()["outputs"][0]["data"] == ["sky" + ANSWER]
    for kinds in ({"of_tensor": "base64"}, {"of_request": "base64"}):
        assert "`content_type`" in (await over_http(**kinds)).json()["error"]
        with pytest.raises(grpc.aio.AioRpcError, match="`content_type`"):
            await over_grpc(**kinds)
