"""tekken.json and tiktoken.model, against mistral-common and tiktoken. The vocabulary is one that the former ships."""

import base64
import json
import random
from functools import cache
from pathlib import Path

import pytest

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.download import locate
from phalanx_launcher.artifacts.ranked_tokenizers import KIMI_PATTERN
from phalanx_router.chat.codec import ChatCodec
from phalanx_router.chat.detection import FormatChoice
from phalanx_router.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.servers import Server

pytestmark = pytest.mark.models

REFERENCES = Path(__file__).parents[3] / ".venv-mistral"
PIECES = [
    *"  \n\n\t.,'/0123_é你好🤗",
    "the",
    "The",
    "HTTPServer",
    "don't",
    "naïve",
    "\r\n",
    "    ",
    "Жук",
    "12345",
    "aaaa",
]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}]


@pytest.fixture(autouse=True)
def references(monkeypatch):
    monkeypatch.syspath_prepend(REFERENCES)


@cache
def shipped():
    return json.loads((REFERENCES / "mistral_common/data/tekken_240911.json").read_text())


def texts():
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) for _ in range(1000)]


def write_tekken(directory, version, size):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    names = [each["token_str"].value for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]", *["[THINK]", "[/THINK]"] * (version == "v13")]
    stored = {"config": shipped()["config"] | {"version": version, "default_vocab_size": size}}
    if version != "v7":
        stored["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    (directory / "tekken.json").write_text(json.dumps(stored | {"vocab": shipped()["vocab"][:size]}))
    return directory / "tekken.json"


def converted(directory):
    return Tokenizer(locate(str(directory), cache=str(directory / "cache")).tokenizer_directory, directory)


def test_the_whole_vocabulary_gives_mistrals_ids(tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    theirs, ours = Tekkenizer.from_file(write_tekken(tmp_path, "v7", 131072)), converted(tmp_path)
    assert (ours.vocab_size, ours.eos_ids) == (131072, {2})
    for text in texts():
        assert ours.encode(text) == theirs.encode(text, bos=True, eos=False)
        assert ours.decode(ours.encode(text)[1:]) == text


@pytest.mark.parametrize("version", ["v7", "v11", "v13"])
def test_a_chat_gives_mistrals_ids_and_its_calls_are_understood(tmp_path, version):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    theirs, ours = MistralTokenizer.from_file(write_tekken(tmp_path, version, 3000)), converted(tmp_path)
    ids = ["abcdefgh1", "abcdefgh2"]

    def history(arguments):
        calls = [{"id": each, "type": "function", "function": {"name": "add", "arguments": arguments}} for each in ids]
        return [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Hello "},
            {"role": "user", "content": "Add these."},
            {"role": "user", "content": "Twice."},
            {"role": "assistant", "content": "", "tool_calls": calls},
            *({"role": "tool", "content": "3", "tool_call_id": each} for each in ids),
        ]

    expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(history('{"é": 1}'), TOOLS)).tokens
    prompt = ours.template.render({"messages": history({"é": 1}), "tools": TOOLS})
    assert (prompt, ours.encode(prompt)) == (ours.decode(expected), expected)
    assert not ChatCodec(ours, ours.template, FormatChoice(None, None)).warnings


def test_a_model_with_only_that_file_chats(tmp_path):
    checkpoints.write(tmp_path, "Mistral3", model_type="mistral", vocab_size=3000)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    write_tekken(tmp_path, "v11", 3000)
    with Server("--model-id", tmp_path, "--huggingface-hub-cache", tmp_path / "cache") as server:
        reply = server.client.generate([{"role": "user", "content": "Hi"}], regex="yes|no")
    assert reply.text in ("yes", "no")


def test_kimis_file_gives_tiktokens_ids(tmp_path):
    import tiktoken

    ranked = shipped()["vocab"][:20_000]
    (tmp_path / "tiktoken.model").write_text("".join(f"{each['token_bytes']} {each['rank']}\n" for each in ranked))
    added = {"20000": {"content": "[BOS]", "special": True}, "20002": {"content": "<think>", "special": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    ranks = {base64.b64decode(each["token_bytes"]): each["rank"] for each in ranked}
    ours = converted(tmp_path)
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert [ours.encode(text) for text in texts()] == theirs.encode_batch(texts())
    assert (ours.encode("[BOS]<think>"), ours.special_ids) == ([20_000, 20_002], {20_000, 20_001})
    assert ours.template.render({"messages": [{"content": "Hi"}]}) == "Hi!"


@pytest.mark.parametrize("text", ["{}", '{"config": {"default_num_special_tokens": "3"}}', "[1"])
def test_a_damaged_file_is_named(tmp_path, text):
    (tmp_path / "tekken.json").write_text(text)
    with pytest.raises(FatalError, match=r"tekken\.json"):
        converted(tmp_path)
