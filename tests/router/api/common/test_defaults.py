"""What a checkpoint's small files, and the flags that replace them, do to requests."""

import json
import shutil

import pytest

from phalanx.internal.errors import FatalError
from tests.support.fake_shard import fake_router, last_admission

RECOMMENDED = {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25, "max_new_tokens": 3}
CHAT = [{"role": "user", "content": "sky"}]


@pytest.fixture
def directory(tokenizer_directory, tmp_path):
    return shutil.copytree(tokenizer_directory, tmp_path / "model")


def recommend(directory, config):
    (directory / "generation_config.json").write_text(json.dumps(config))


def last_sampling(router):
    sampling = last_admission(router).sampling
    return sampling.temperature, sampling.top_k, sampling.repetition_penalty


async def test_recommendations_fill_what_a_request_leaves_out(directory):
    recommend(directory, RECOMMENDED)
    async with fake_router(directory) as router:
        assert len((await router.client.generate("sky")).tokens) == 3
        assert last_sampling(router) == (0.5, 20, 1.25)
        assert len((await router.client.generate("sky", temperature=0, top_k=0, max_new_tokens=5)).tokens) == 5
        assert last_sampling(router) == (0, 0, 1.25)
        await router.http.post("/v1/chat/completions", json={"messages": CHAT, "temperature": None})
        assert last_sampling(router) == (0.5, 20, 1.25)
        await router.http.post("/v1/completions", json={"prompt": "sky", "temperature": 1, "top_k": -1})
        assert last_sampling(router) == (1, 0, 1.25)
        await router.http.post("/v1/generate", json={"text_content": {"text": "sky"}, "max_tokens": 1})
        assert last_sampling(router) == (0.5, 20, 1.25)
        await router.http.post("/v2/models/fake/generate", json={"text_input": "sky", "top_k": 3})
        assert last_sampling(router) == (0.5, 3, 1.25)
        await router.http.post("/generate", json={"inputs": "sky"})
        assert last_sampling(router) == (0, 0, 1)


@pytest.mark.parametrize(
    ("changes", "settings", "expected"),
    [({"do_sample": False}, {}, (0, 0, 1.25)), ({}, {"ignore_generation_config": True}, (0, 0, 1))],
)
async def test_recommendations_that_do_not_count(directory, changes, settings, expected):
    recommend(directory, RECOMMENDED | changes)
    async with fake_router(directory, **settings) as router:
        await router.client.generate("sky", max_new_tokens=1)
        assert last_sampling(router) == expected


@pytest.mark.parametrize(("name", "value"), [("top_p", 7), ("top_k", 0.5), ("temperature", "hot")])
async def test_a_bad_recommendation_is_refused_at_the_start(directory, name, value):
    recommend(directory, RECOMMENDED | {name: value})
    with pytest.raises(FatalError, match=f"generation_config.json: .*{name}"):
        async with fake_router(directory):
            pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_a_template_from_the_flag(directory, tmp_path, encoding):
    path = tmp_path / "own.jinja"
    path.write_text("{% for m in messages %}\nthe {{ m.content }}\n{% endfor %}\n", encoding, newline="\r\n")
    async with fake_router(directory, chat_template=path) as router:
        assert "".join(token.text for token in await router.client.tokenize(CHAT)) == "the sky\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "never reads"), (b"{% for", "is broken"), ("{{ a }}".encode("utf-16"), "UTF-8")],
)
async def test_a_bad_template_file_is_named(directory, tmp_path, content, message):
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(FatalError, match=message):
        async with fake_router(directory, chat_template=tmp_path / "own.jinja"):
            pass


async def test_named_templates_as_transformers_saves_them(directory):
    turns = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}" + turns)
    (directory / "chat_template.jinja").write_text(turns)
    blue = [{"type": "function", "function": {"name": "blue"}}]
    async with fake_router(directory) as router:
        for tools, expected in (([], "sky"), (blue, json.dumps(blue) + "sky")):
            await router.http.post("/v1/chat/completions", json={"messages": CHAT, "tools": tools, "max_tokens": 1})
            admission = last_admission(router)
            assert router.model.tokenizer.decode(admission.token_ids[: admission.prompt_tokens]) == expected
