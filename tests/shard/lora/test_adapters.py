import json
import random
import shutil
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.errors import FatalError
from phalanx.internal.sampling_params import GREEDY
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.options import ShardOptions
from tests.support import adapters, checkpoints
from tests.support.marks import breadth_except
from tests.support.options import options
from tests.support.ranks import Ranks

PROMPT = random.Random(0).choices(range(3, 280), k=90)


def logprobs_by_adapter(runner, numbers, chunks=(70, 1, 19)):
    """Run the prompt once for each of these adapters, all in the same steps."""
    common = {"token_ids": PROMPT, "prompt_tokens": 90, "sampling": GREEDY.to_proto(), "prompt_logprobs": True}
    admitted = [pb.Admission(id=n, adapter=n, blocks=range(3 * n + 3, 3 * n + 6), **common) for n in numbers]
    results = [
        runner.step(pb.Step(admitted=[] if index else admitted, admissions=numbers, token_counts=[size] * len(numbers)))
        for index, size in enumerate(chunks)
    ]
    return {n: torch.tensor([value for each in results for value in each.prompt_logprobs[n].logprobs]) for n in numbers}


# Separate layers; fused, transposed and interleaved ones; a checkpoint whose names are nested otherwise; and experts.
NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}
FAMILIES = {"Llama": {}, "Phi3": {"head_dim": None}, "GPT2": NO_GROUPS, "Bloom": NO_GROUPS}
FAMILIES |= {"Gemma3": {"tie_word_embeddings": True}, "Mixtral": checkpoints.EXPERTS}


@pytest.mark.parametrize("family", breadth_except(FAMILIES, "Llama", "GPT2"))
def test_two_adapters_and_the_base_model_in_one_batch_each_match_peft(tmp_path, family):
    pair = adapters.write_pair(checkpoints.write(tmp_path, family, **FAMILIES[family]), tmp_path)
    expected = {}
    for number, directory in enumerate([None, *pair.values()]):
        model = adapters.load_adapted(tmp_path, directory)
        expected[number] = checkpoints.reference_logprobs(model, PROMPT)[range(89), PROMPT[1:]]
    assert all((expected[number] - expected[0]).abs().max() > 0.01 for number in (1, 2))
    if family == "GPT2":  # as the original checkpoints are stored; an adapter's names have the prefix all the same
        weights = load_file(path := tmp_path / "model.safetensors")
        save_file({name.removeprefix("transformer."): tensor.clone() for name, tensor in weights.items()}, path)
    for num_shard, kernels in product((1, 2), ("tuned", "reference")):
        ranks = Ranks(tmp_path, num_shard, kernels=kernels, adapters=list(pair.items()))
        assert_close(logprobs_by_adapter(ranks, [2, 0, 1]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_each_has_the_bits_that_it_has_alone(tiny_llama, tiny_adapters, settings):
    start = partial(Ranks, tiny_llama, 2, kernels="tuned", **settings)
    together = logprobs_by_adapter(start(adapters=list(tiny_adapters.items()), shard_threads=2), [1, 0, 2])
    for number, loaded in enumerate([[], *([each] for each in tiny_adapters.items())]):
        [alone] = logprobs_by_adapter(start(adapters=loaded), [len(loaded)], chunks=(2, 88)).values()
        assert torch.equal(alone, together[number])


def test_adapters_count_in_the_memory_estimate(tiny_llama, tiny_adapters):
    values = {"model_path": tiny_llama, "num_shard": 1, "device": "cpu", "shard_uds_path": "unused"}
    listed = list(tiny_adapters.items())
    plain, adapted = (
        MemoryEstimate.of(ModelConfig(tiny_llama), options(ShardOptions, **values, adapters=each), torch.float32)
        for each in ([], listed)
    )
    lora_layers = Ranks(tiny_llama, kernels="reference", adapters=listed).shards[0].model.lora_layers
    held_bytes = sum(each.shrink.data.nbytes + each.expand.data.nbytes for each in lora_layers)
    assert adapted.weight_bytes - plain.weight_bytes == held_bytes > 0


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
        load(tiny_llama, adapters=[("odd", directory)])


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_tensors_that_no_layer_takes_are_refused(load, tiny_llama, tmp_path, target):
    adapters.write_adapter(tiny_llama, tmp_path, target_modules=["q_proj", target])
    with pytest.raises(FatalError, match=rf"there is no place for \S*{target}\."):
        load(tiny_llama, adapters=[("odd", tmp_path)])


def test_adapted_experts_are_refused(load, tiny_mixtral, tmp_path):
    adapters.write_adapter(tiny_mixtral, tmp_path, target_modules=["q_proj", "w1", "w2", "w3"])
    with pytest.raises(FatalError, match=r"it sets target_parameters|there is no place for \S*experts"):
        load(tiny_mixtral, adapters=[("odd", tmp_path)])
