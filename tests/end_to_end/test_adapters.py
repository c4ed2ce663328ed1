"""Two adapters on two shards, through every API."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from phalanx import PhalanxError
from tests.support import checkpoints
from tests.support.adapters import load_adapted
from tests.support.servers import Server, answer_of

NAMES = ["", "everywhere", "patterned"]
PROMPT = list(range(20, 90))
LONG = {"max_new_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def directories(tiny_adapters, tmp_path_factory):
    parent = tmp_path_factory.mktemp("with space")
    return {name: shutil.copytree(directory, parent / name) for name, directory in tiny_adapters.items()}


@pytest.fixture(scope="module")
def server(tiny_llama, directories):
    listed = ", ".join(f"{name}={directory}" for name, directory in directories.items())
    arguments = ["--model-id", tiny_llama, "--served-model-name", "base", "--num-shard", 2, "--speculate", 2]
    with Server(*arguments, environment={"LORA_ADAPTERS": listed}) as server:
        yield server


def together(server, prompt=PROMPT):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: server.client.generate(prompt, adapter=name, **LONG), NAMES))


def test_each_matches_peft(server, tiny_llama, directories):
    for name, reply in zip(NAMES, together(server), strict=True):
        ids, logprobs = zip(*answer_of(reply), strict=True)
        model = load_adapted(tiny_llama, directories.get(name))
        expected = checkpoints.reference_logprobs(model, [*PROMPT, *ids], checkpoints.TOKENIZER_SIZE)[69:-1]
        assert list(logprobs) == pytest.approx(expected[range(40), ids].tolist(), abs=2e-4)


def test_each_has_its_own_prefix_cache_and_the_bits_that_it_has_alone(server):
    prompt = PROMPT[::-1]
    alone = [server.client.generate(prompt, adapter=name, **LONG) for name in NAMES]
    again = together(server, prompt)
    assert [reply.summary.usage.cached_input_tokens for reply in alone + again] == [0] * 3 + [64] * 3
    assert list(map(answer_of, again)) == list(map(answer_of, alone))


def test_every_api_chooses_them(server):
    texts = {name: server.client.generate("the sky", adapter=name, max_new_tokens=9).text for name in NAMES}
    chat = [{"role": "user", "content": "the sky"}]
    assert len(set(texts.values())) == 3
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        for name, text in texts.items():
            tgi = {"inputs": "the sky", "parameters": {"adapter_id": name, "max_new_tokens": 9}}
            assert http.post("/generate", json=tgi).json()["generated_text"] == text
            common = {"model": name or "base", "max_tokens": 9, "temperature": 0}
            reply = http.post("/v1/completions", json=common | {"prompt": "the sky"}).json()
            assert (reply["model"], reply["choices"][0]["text"]) == (name or "base", text)
            [choice] = http.post("/v1/chat/completions", json=common | {"messages": chat}).json()["choices"]
            assert choice["message"]["content"] == server.client.generate(chat, adapter=name, max_new_tokens=9).text
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [
            ("base", None),
            ("everywhere", "base"),
            ("patterned", "base"),
        ]
        assert http.get("/v1/models/patterned").json() == cards[2]
        assert http.get("/info").json()["adapters"] == server.client.info().adapters == NAMES[1:]
        unknown = http.post("/v1/completions", json={"model": "other", "prompt": "a"})
        assert unknown.status_code == 404 and "everywhere, patterned" in unknown.text
    with pytest.raises(PhalanxError, match=r"`adapter` names no adapter .* everywhere, patterned") as refused:
        server.client.generate("a", adapter="other")
    assert refused.value.code == grpc.StatusCode.INVALID_ARGUMENT


def kill_a_shard(server):
    os.kill(server.records("^started shard 1$")[-1]["pid"], signal.SIGKILL)


def test_an_answer_survives_a_dead_shard_unless_its_adapter_has_changed(server, directories):
    """This ends the server, so it comes last."""
    options = {"adapter": "patterned", "max_new_tokens": 400, "ignore_eos": True}
    expected, stream = server.client.generate(PROMPT, **options), server.client.generate_stream(PROMPT, **options)
    replies = [next(stream)]
    kill_a_shard(server)
    assert [token for reply in [*replies, *stream] for token in answer_of(reply)] == answer_of(expected)
    server.wait_for("^recovered$")

    shutil.copytree(directories["everywhere"], directories["patterned"], dirs_exist_ok=True)
    kill_a_shard(server)
    server.wait_for(r"files have changed since the server started \(.*patterned")
