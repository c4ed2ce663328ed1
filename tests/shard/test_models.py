import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from tests.support import checkpoints

PROMPT = random.Random(0).choices(range(3, 280), k=200)


def prompt_logprobs(runner):
    sampling = pb.Sampling(top_p=1, typical_p=1, repetition_penalty=1)
    admission = pb.Admission(
        id=1, token_ids=PROMPT, prompt_tokens=200, blocks=range(9, 2, -1), sampling=sampling, prompt_logprobs=True
    )
    steps = [pb.Step(admitted=[admission], admissions=[1], token_counts=[131])]
    steps += [pb.Step(admissions=[1], token_counts=[count]) for count in (1, 68)]
    return torch.tensor([value for step in steps for value in runner.step(step).prompt_logprobs[1].logprobs])


def assert_matches_transformers(runner, directory):
    expected = checkpoints.reference_logprobs(checkpoints.load_reference(directory), PROMPT)
    assert_close(prompt_logprobs(runner), expected[range(199), PROMPT[1:]], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize(
    ("write", "overrides"),
    [
        (checkpoints.write_llama, {}),
        (checkpoints.write_llama, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        (checkpoints.write_gpt2, {}),
        (
            checkpoints.write_gpt2,
            {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": 7},
        ),
    ],
)
def test_families(load, tmp_path, kernels, write, overrides):
    assert_matches_transformers(load(write(tmp_path, **overrides), kernels=kernels), tmp_path)


ORIGINAL = {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False, **ORIGINAL},
        {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0],
            "long_factor": [4.0] * 5,
            "original_max_position_embeddings": 256,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scalings_in_both_spellings(load, tmp_path, scaling):
    checkpoints.write_llama(tmp_path, rope_parameters={"rope_theta": 500.0, **scaling})
    current = load(tmp_path)
    assert_matches_transformers(current, tmp_path)
    older = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    checkpoints.edit_config(tmp_path, rope_parameters=None, rope_scaling=older, rope_theta=500.0)
    assert torch.equal(prompt_logprobs(load(tmp_path)), prompt_logprobs(current))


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


def test_a_tied_head_may_be_stored_too(load, tmp_path):
    expected = prompt_logprobs(load(checkpoints.write_llama(tmp_path, tie_word_embeddings=True)))
    edit_weights(tmp_path, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"].clone()}))
    assert torch.equal(prompt_logprobs(load(tmp_path)), expected)


def test_an_index_is_followed_and_strays_are_ignored(load, copy, tiny_llama):
    split_weights(copy)
    (copy / "model.safetensors").write_bytes(b"stray")
    assert_matches_transformers(load(copy), tiny_llama)


def test_dtype_rounds_the_weights(load, copy):
    rounded = load(copy, dtype="bfloat16", compute_dtype="float32")
    edit_weights(copy, lambda w: w.update({name: w[name].bfloat16().float() for name in w if w[name].dim() == 2}))
    assert_matches_transformers(rounded, copy)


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
        (lambda d: checkpoints.edit_config(d, architectures=["T5Model"]), "T5Model is not supported"),
        (lambda d: checkpoints.edit_config(d, rope_scaling={"type": "novel"}), "unknown rope scaling 'novel'"),
        (lambda d: checkpoints.edit_config(d, quantization_config={"quant_method": "awq"}), "quantized with awq"),
    ],
)
def test_bad_checkpoints_are_refused_by_name(load, copy, damage, message):
    damage(copy)
    with pytest.raises(FatalError, match=message):
        load(copy)


def test_a_cache_that_cannot_fit_is_refused(load, tiny_llama):
    with pytest.raises(FatalError, match="lower --max-batch-total-tokens"):
        load(tiny_llama, max_batch_total_tokens=10**12)
