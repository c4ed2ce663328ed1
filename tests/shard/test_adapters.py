import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from benchmarks.in_process import GREEDY
from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from tests.support import adapters, checkpoints

PROMPT = random.Random(0).choices(range(3, 280), k=90)


def logprobs_by_adapter(runner, numbers, chunks=(70, 1, 19)):
    """Run the prompt once for each of these adapters, all in the same steps."""
    runner.open(pb.Open(vocab_size=checkpoints.TOKENIZER_SIZE))
    common = {"token_ids": PROMPT, "prompt_tokens": 90, "sampling": pb.Sampling(**GREEDY), "prompt_logprobs": True}
    admitted = [pb.Admission(id=n, adapter=n, blocks=range(3 * n + 3, 3 * n + 6), **common) for n in numbers]
    results = [
        runner.step(pb.Step(admitted=[] if index else admitted, admissions=numbers, token_counts=[size] * len(numbers)))
        for index, size in enumerate(chunks)
    ]
    return {n: torch.tensor([value for each in results for value in each.prompt_logprobs[n].logprobs]) for n in numbers}


def without_wrapper(directory):
    """As the original GPT-2 checkpoints are stored. An adapter's names have it all the same."""
    weights = load_file(directory / "model.safetensors")
    renamed = {name.removeprefix("transformer."): tensor.clone() for name, tensor in weights.items()}
    save_file(renamed, directory / "model.safetensors", {"format": "pt"})
    return directory


WRITERS = {"llama": checkpoints.write_llama, "gpt2": lambda path: without_wrapper(checkpoints.write_gpt2(path))}


@pytest.mark.parametrize("family", WRITERS)
def test_two_adapters_and_the_base_model_in_one_batch_each_match_peft(load, tmp_path, family):
    pair = adapters.write_pair(WRITERS[family](tmp_path), tmp_path)
    expected = {}
    for number, directory in enumerate([None, *pair.values()]):
        model = adapters.load_adapted(tmp_path, directory)
        expected[number] = checkpoints.reference_logprobs(model, PROMPT, 290)[range(89), PROMPT[1:]]
    assert all((expected[number] - expected[0]).abs().max() > 0.05 for number in (1, 2))
    for kernels in ("tuned", "reference"):
        runner = load(tmp_path, kernels=kernels, lora_adapters=list(pair.items()))
        assert_close(logprobs_by_adapter(runner, [2, 0, 1]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_each_has_the_bits_that_it_has_alone(load, tiny_llama, tiny_adapters, settings):
    runner = load(tiny_llama, kernels="tuned", lora_adapters=list(tiny_adapters.items()), shard_threads=2, **settings)
    together = logprobs_by_adapter(runner, [1, 0, 2])
    for number in together:
        assert torch.equal(logprobs_by_adapter(runner, [number], chunks=(2, 88))[number], together[number])
    assert torch.equal(logprobs_by_adapter(load(tiny_llama, **settings), [0])[0], together[0])


def edit_config(**changes):
    def edit(directory):
        path = directory / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_tensors(change):
    def edit(directory):
        path = directory / "adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)

    return edit


SECOND_FACTOR = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(peft_type="IA3"), "its peft_type is IA3"),
        (edit_config(use_dora=True), "it sets use_dora,"),
        (edit_config(modules_to_save=["lm_head"]), "it sets modules_to_save,"),
        (edit_config(alora_invocation_tokens=[4]), "it sets alora_invocation_tokens,"),
        (edit_config(novel_config={"a": 1}), "it sets novel_config,"),
        (edit_config(init_lora_weights="pissa"), "its init_lora_weights is pissa"),
        (edit_config(lora_alpha="8"), "lora_alpha and the values of alpha_pattern must be numbers"),
        (edit_config(r=0), "r and the values of rank_pattern must be positive integers"),
        (edit_config(rank_pattern={"(": 2}), "rank_pattern must map regular expressions"),
        (edit_config(r=8), r".*q_proj.lora_A.weight has shape \[4, 54\], but its rank and the model imply \[8, 54\]"),
        (edit_tensors(lambda tensors: tensors.pop(SECOND_FACTOR)), f"it has no tensor {SECOND_FACTOR}"),
        (edit_tensors(lambda tensors: tensors[SECOND_FACTOR].div_(0)), f"{SECOND_FACTOR} must hold finite"),
        (edit_tensors(dict.clear), "it holds no tensors"),
        (lambda path: (path / "adapter_model.safetensors").write_bytes(b"cut"), ".* is missing or damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, tiny_llama, tiny_adapters, tmp_path, damage, message):
    damage(directory := shutil.copytree(tiny_adapters["everywhere"], tmp_path / "adapter"))
    with pytest.raises(FatalError, match=f"the adapter odd cannot be used: {message}"):
        load(tiny_llama, lora_adapters=[("odd", directory)])


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_tensors_that_no_layer_takes_are_refused(load, tiny_llama, tmp_path, target):
    adapters.write_adapter(tiny_llama, tmp_path, target_modules=["q_proj", target])
    with pytest.raises(FatalError, match=rf"there is no place for \S*{target}\."):
        load(tiny_llama, lora_adapters=[("odd", tmp_path)])
