"""Finding GGUF files, serving them, and refusing bad ones."""

import random
import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from phalanx.internal.errors import FatalError
from phalanx_launcher.artifacts.download import locate
from phalanx_launcher.artifacts.gguf.selection import choose
from tests.support import drafts, gguf_files, hub
from tests.support.servers import Server

REPOSITORY = "owner/tiny-GGUF"
NAMES = ["Tiny-3.1-8B-Q4_K_M.gguf", "Tiny-3.1-8B-UD-Q4_K_XL.gguf", "tiny.q4_0.gguf", "Tiny-BF16.gguf", "Tiny-F16.gguf"]
NAMES += ["Q8_0/Tiny-Q8_0-00001-of-00002.gguf", "Q8_0/Tiny-Q8_0-00002-of-00002.gguf", "mmproj-F16.gguf", "README.md"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_files.write(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def whole(source):
    gguf_files.convert(source, path := source.parent / "whole.gguf", gguf_files.like_q4_k_m)
    return path


def refusal(path, scratch):
    with pytest.raises(FatalError) as caught:
        locate(str(path), cache=str(scratch))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("q4_k_m", [0]), ("UD-Q4_K_XL", [1]), ("Q4_0", [2]), ("F16", [4]), ("Q8_0", [5, 6]), ("Tiny-BF16.gguf", [3])],
)
def test_a_tag_chooses_its_own_files(tag, chosen):
    assert choose(REPOSITORY, NAMES, tag) == [NAMES[index] for index in chosen]


@pytest.mark.parametrize(("tag", "problem"), [(None, "several GGUF models"), ("Q4_K", "no GGUF file for Q4_K")])
def test_without_a_right_tag_the_choices_are_listed(tag, problem):
    with pytest.raises(
        FatalError, match=f"{problem}; give .*:TAG with one of BF16, F16, Q4_0, Q4_K_M, Q8_0, UD-Q4_K_XL"
    ):
        choose(REPOSITORY, NAMES, tag)


def test_a_split_file_from_the_hub_chats_as_its_twin_does_and_nothing_else_is_fetched(source, tmp_path):
    (files := tmp_path / "repository").mkdir()
    twin = gguf_files.convert(source, files / "tiny-Q4_K_M.gguf", gguf_files.like_q4_k_m, split_max_tensors=8)
    (files / "tiny-Q8_0.gguf").write_text("not wanted")
    chat, flags = [{"role": "user", "content": "the sky is 青い"}], ("--compute-dtype", "float32")
    with Server("--model-id", twin, *flags) as server:
        expected = server.client.generate(chat, max_new_tokens=24)
    with hub.serving("http://127.0.0.1:0", {REPOSITORY: files}) as (url, requests):
        for offline in "01":
            environment = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": offline}
            model = ("--model-id", f"{REPOSITORY}:Q4_K_M", "--huggingface-hub-cache", tmp_path / "cache")
            with Server(*model, *flags, environment=environment) as server:
                reply = server.client.generate(chat, max_new_tokens=24)
            assert (reply.text, reply.summary.usage) == (expected.text, expected.summary.usage)
    fetched = {path.rpartition("/")[2] for _, path in requests if "/resolve/" in path}
    assert fetched == {f"tiny-Q4_K_M-0000{part}-of-00003.gguf" for part in (1, 2, 3)}


def test_a_missing_or_renamed_part_is_named(source, tmp_path):
    gguf_files.convert(source, tmp_path / "tiny.gguf", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert "by its name it is part 1 of 1" in refusal(shutil.copy(first, tmp_path / "alone.gguf"), tmp_path)
    second.unlink()
    assert f"cannot read {second}" in refusal(first, tmp_path)


def test_a_file_cut_anywhere_is_called_truncated(whole, tmp_path):
    data, path = whole.read_bytes(), tmp_path / "cut.gguf"
    for size in [*range(4, 9000, 97), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:size])
        assert f"{path} is truncated or damaged" in refusal(path, tmp_path)


def test_a_damaged_header_is_read_or_refused_and_never_crashes(whole, tmp_path):
    data, path, rng, refused = whole.read_bytes(), tmp_path / "damaged.gguf", random.Random(0), 0
    for _ in range(300):
        place = rng.choice([rng.randrange(700), rng.randrange(7500)])
        path.write_bytes(data[:place] + bytes([rng.choice([0, 1, 9, 255])]) + data[place + 1 :])
        try:
            locate(str(path), cache=str(tmp_path))
        except FatalError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 100


def test_a_page_saved_in_place_of_the_file_is_not_gguf(tmp_path):
    (tmp_path / "page.gguf").write_text("<!doctype html>")
    assert "is not a GGUF file" in refusal(tmp_path / "page.gguf", tmp_path)


def add_tensor(name, kind, num_bytes):
    return lambda writer: writer.add_tensor(
        name, np.zeros((1, num_bytes), np.uint8), raw_dtype=GGMLQuantizationType[kind]
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "mamba"), "the GGUF architecture 'mamba'"),
        (lambda writer: writer.add_head_count_kv(3), "3 KV heads do not divide its 8 heads"),
        (lambda writer: writer.add_head_count([8, 8]), "llama.attention.head_count must be an integer"),
        (lambda writer: writer.add_block_count(1), "of 1 blocks has no place for blk.1."),
        (lambda writer: writer.add_causal_attention(False), "an embedding model"),
        (lambda writer: writer.add_string("llama.rope.scaling.type", "new"), "unknown RoPE scaling 'new'"),
        (add_tensor("blk.0.extra.weight", "IQ2_XXS", 66), "blk.0.extra.weight is stored as IQ2_XXS"),
        (add_tensor("blk.0.attn_sinks.weight", "Q8_0", 34), "no place for blk.0.attn_sinks.weight"),
    ],
)
def test_what_cannot_be_served_is_named(source, tmp_path, edit, message):
    gguf_files.convert(source, tmp_path / "model.gguf", edit=edit)
    assert message in refusal(tmp_path / "model.gguf", tmp_path)


@pytest.mark.models
def test_a_gguf_file_drafts_for_another(whole, tmp_path):
    gguf_files.convert(whole.with_suffix(".twin"), tmp_path / "large.gguf", lambda name: "Q8_0")
    model, options = ("--model-id", tmp_path / "large.gguf"), {"max_new_tokens": 40, "ignore_eos": True}
    with Server(*model) as server:
        expected = server.client.generate("the sky", **options)
    with Server(*model, "--draft-model", whole, environment=drafts.environment(tmp_path)) as server:
        assert server.client.generate("the sky", **options).tokens == expected.tokens
        assert server.metric("phalanx_accepted_draft_tokens_sum") > 10
