"""The manual's commands put MiniLM into a repository, and the openai SDK gets what ONNX Runtime gives directly."""

import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import openai
import pytest
import tokenizers

from tests.support.servers import Server

MANUAL = (Path(__file__).parents[2] / "docs/embeddings.md").read_text().partition("## Exported models")[2]
COMMANDS, EXAMPLE = (re.search(f"```{language}\n(.*?)```", MANUAL, re.S)[1] for language in ("sh", "python"))
SENTENCE = "The lighthouse keeper counted the ships that passed before the fog came in."
TEXTS = ["Hi", "Größe, naïveté, 你好 🤗", " ", *(" ".join([SENTENCE] * count) for count in (16, 1, 9, 2, 1, 4))]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("minilm")


@pytest.fixture(scope="module")
def minilm(home):
    setup, _, flags = COMMANDS.partition("phalanx serve")
    environment = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run(["sh", "-ec", setup], cwd=home, env=os.environ | environment, check=True)
    with (
        Server(*flags.split(), cwd=home) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client
        assert not server.errors


@pytest.fixture(scope="module")
def direct(home, minilm):
    """Each text's ids and vector, alone and without padding."""
    tokenizer = tokenizers.Tokenizer.from_file(str(home / "models/minilm/1/tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    session = onnxruntime.InferenceSession(home / "models/minilm/1/model.onnx")
    ids, vectors = [tokenizer.encode(text).ids for text in TEXTS], []
    for row in map(np.atleast_2d, ids):
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
        mean = session.run(None, inputs)[0][0].mean(axis=0)
        vectors.append(mean / np.linalg.norm(mean))
    assert 128 < max(map(len, ids)) <= 256  # past the truncation that is saved in the file
    return ids, vectors


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_a_batch_gets_the_models_own_values(minilm, direct, encoding):
    ids, vectors = direct
    for given in (TEXTS, ids):
        reply = minilm.embeddings.create(model="minilm", input=given, **encoding)
        np.testing.assert_allclose([item.embedding for item in reply.data], vectors, atol=1e-6)
        assert (reply.model, reply.usage.prompt_tokens) == ("minilm", sum(map(len, ids)))


def test_so_do_many_callers_at_once(minilm, direct):
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda text: minilm.embeddings.create(model="minilm", input=text), TEXTS * 4))
    np.testing.assert_allclose([reply.data[0].embedding for reply in replies], direct[1] * 4, atol=1e-6)


def test_the_sdk_understands_the_list_and_the_refusals(minilm):
    assert [model.id for model in minilm.models.list()] == [minilm.models.retrieve("minilm").id] == ["minilm"]
    with pytest.raises(openai.BadRequestError, match=r"`input\.1` has more than the model's 256 tokens"):
        minilm.embeddings.create(model="minilm", input=["short", "word " * 255])
    with pytest.raises(openai.BadRequestError, match="`dimensions` must be 384"):
        minilm.embeddings.create(model="minilm", input="short", dimensions=64)
    with pytest.raises(openai.NotFoundError, match="this server has minilm"):
        minilm.embeddings.create(model="text-embedding-3-small", input="short")


def test_the_manuals_example(minilm):
    example = EXAMPLE.replace("http://127.0.0.1:3000/v1", str(minilm.base_url))
    assert 0.5 < float(subprocess.check_output([sys.executable, "-c", example])) < 0.9
