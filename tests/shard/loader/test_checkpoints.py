import ctypes
import gc
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.internal.errors import FatalError
from tests.support import checkpoints
from tests.support.in_process import LLAMA_3_8B, write_checkpoint
from tests.support.logits import assert_matches, expected_logprobs
from tests.support.ranks import Ranks


@pytest.fixture
def copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_weights(directory, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    edit(weights)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def split_weights(directory):
    weights = load_file(directory / "model.safetensors")
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("head", "num_tables"),
    [
        (lambda w: w["model.embed_tokens.weight"].clone(), 1),
        (lambda w: w.pop("model.embed_tokens.weight"), 1),
        (lambda w: w["model.embed_tokens.weight"].index_fill(0, torch.tensor(300), 0.5), 2),
    ],
    ids=["a copy", "alone", "trained apart"],
)
def test_a_tied_head_may_be_stored(tmp_path, monkeypatch, caplog, head, num_tables):
    monkeypatch.setattr("phalanx_shard.loader.checkpoint._ROWS_PER_COMPARISON", 128)
    checkpoints.write_llama(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda w: w.update({"lm_head.weight": head(w)}))
    ranks = Ranks(tmp_path, 2)
    assert_matches(ranks, expected_logprobs(tmp_path))
    assert [len(shard.model.tables) for shard in ranks.shards] == [num_tables] * 2
    assert "no place" not in caplog.text


def test_tensors_that_nothing_reads_are_named(copy, caplog):
    extra = {"q_proj.bias": torch.ones(90), "rotary_emb.inv_freq": torch.ones(5)}
    edit_weights(copy, lambda w: w.update({f"model.layers.0.self_attn.{name}": extra[name] for name in extra}))
    Ranks(copy)
    assert "for 1 of the checkpoint's tensors, such as model.layers.0.self_attn.q_proj.bias" in caplog.text


def test_an_index_is_followed_and_strays_are_ignored(copy, tiny_llama):
    split_weights(copy)
    (copy / "model.safetensors").write_bytes(b"stray")
    assert_matches(Ranks(copy), expected_logprobs(tiny_llama))


def test_dtype_rounds_the_weights(copy):
    rounded = Ranks(copy, dtype="bfloat16", compute_dtype="float32")
    edit_weights(copy, lambda w: w.update({name: w[name].bfloat16().float() for name in w if w[name].dim() == 2}))
    assert_matches(rounded, expected_logprobs(copy))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: edit_weights(d, lambda w: w.pop("lm_head.weight")), "no tensor lm_head.weight"),
        (lambda d: edit_weights(d, lambda w: w.update({"model.norm.weight": torch.ones(54).char()})), "stored as I8"),
        (lambda d: (split_weights(d), (d / "part-1.safetensors").unlink()), "part-1.safetensors is missing"),
        (lambda d: (split_weights(d), truncate(d / "part-0.safetensors")), "part-0.safetensors is truncated"),
        (lambda d: (d / "model.safetensors").rename(d / "pytorch_model.bin"), "model.safetensors is missing"),
        (lambda d: truncate(d / "config.json"), "config.json is not valid JSON"),
        (lambda d: checkpoints.edit_config(d, intermediate_size=100), "but config.json implies"),
        (lambda d: checkpoints.edit_config(d, hidden_size="big"), "hidden_size must be a positive integer"),
        (lambda d: checkpoints.edit_config(d, rope_scaling="linear"), "rope_scaling must be a JSON object"),
        (lambda d: checkpoints.edit_config(d, hidden_act="mish"), "activation 'mish' is not supported"),
        (lambda d: checkpoints.edit_config(d, architectures=["LlamaModel"]), "LlamaModel is not supported"),
        (lambda d: checkpoints.edit_config(d, rope_scaling={"type": "novel"}), "unknown rope scaling 'novel'"),
        (lambda d: checkpoints.edit_config(d, quantization_config={"quant_method": "hqq"}), "quantized with hqq"),
    ],
)
def test_bad_checkpoints_are_refused_by_name(copy, damage, message):
    damage(copy)
    with pytest.raises(FatalError, match=message):
        Ranks(copy)


def test_a_cache_that_cannot_fit_is_refused(tiny_llama):
    with pytest.raises(FatalError, match="lower --max-batch-total-tokens"):
        Ranks(tiny_llama, max_batch_total_tokens=10**12)


@pytest.mark.parametrize("num_shard", [1, 2])
def test_loading_takes_little_more_memory_than_the_weights(tmp_path, tiny_llama, num_shard):
    def status_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    shape = {"vocab_size": 300, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 40}
    write_checkpoint(tmp_path, LLAMA_3_8B | shape, torch.float32)
    weight_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
    Ranks(tiny_llama, num_shard)  # loads the kernels
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the weights may land in what earlier tests have freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    Ranks(tmp_path, num_shard)
    assert 0.9 * weight_bytes < status_bytes("VmHWM") - before < 1.3 * weight_bytes
