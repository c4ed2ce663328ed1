"""A repository in format 1, with every key of its config.yaml, opens whole. Never edit `repository-v1/`."""

import shutil
from pathlib import Path

import pytest
import tokenizers

from tests.support import tensor_models
from tests.support.tensor_router import tensor_router

_EMBEDDER = """m (int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, 2] other, float[N, L, 2] states)
    <float[3, 2] table = {1, 2, 3, 4, 50, 60}> { states = Gather(table, input_ids) other = Neg(states) }"""


@pytest.fixture
def root(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "repository-v1", tmp_path / "models")
    for number in (9, 10, 11):
        tensor_models.write_scale(root / f"pinned/{number}", number)
    tensor_models.write_scale(root / "dated/2024-03-01T10:00:00Z", 2)
    tensor_models.write_ranker(root / "exported/1")
    tensor_models.write_scripted(root / "scripted/1", tensor_models.ranker())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tensor_models.write_onnx(root / "embedder/1", _EMBEDDER) / "tokenizer.json"))
    return root


async def test_every_file_and_key_takes_effect(root):
    async with tensor_router(root) as router:

        async def post(path, **body):
            return (await router.http.post(path, json=body)).json()

        listed = (await router.http.get("/models")).json()["models"]
        assert {card["modelName"]: (card["version"], card["status"]) for card in listed} == {
            "dated": ("1709287200000", "READY"),
            "embedder": ("1", "READY"),
            "exported": ("1", "READY"),
            "pinned": ("10", "READY"),
            "scripted": ("1", "READY"),
        }
        cards = [each["models"][0] for each in (await router.http.get("/models/pinned")).json()]
        assert [(card["version"], card["batchSize"], card["queueSize"]) for card in cards] == [
            ("10", 16, 7),
            ("11", 16, 7),
        ]
        classes = await post("/v1/models/pinned:classify", examples=[{"features": [1, 2, 3]}])
        assert classes == {"results": [[["low", 10], ["middle", 20], ["high", 30]]]}
        [embedded] = (await post("/v1/embeddings", input="a b c", dimensions=1))["data"]
        assert (embedded["embedding"], embedded["truncated"]) == ([2], True)
        inputs = {"features": [[1.0, 2.0, 3.0, 4.0]], "item": [5]}
        exported, scripted = [
            await post(f"/v1/models/{name}:predict", inputs=inputs) for name in ("exported", "scripted")
        ]
        assert exported["outputs"]["classes"][0] == pytest.approx(scripted["outputs"]["classes"][0])
