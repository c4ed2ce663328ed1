import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.loader.memory_estimate import MemoryEstimate
from phalanx_shard.loader.trial_build import try_to_build
from phalanx_shard.options import ShardOptions
from tests.support import checkpoints
from tests.support.logits import assert_matches, expected_logprobs, prompt_logprobs
from tests.support.marks import breadth_except
from tests.support.options import options
from tests.support.ranks import Ranks

SHAPE = {"hidden_size": 72, "head_dim": None}
CASES = {
    "Granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "embedding_multiplier": 2.0},
    "Cohere2": {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 0.5},
    "OPT": {"ffn_dim": 101, "word_embed_proj_dim": 40, "num_key_value_heads": None},
    "Starcoder2": {"sliding_window": 40},
    "Olmoe": {"intermediate_size": 96, "num_experts": 5, "num_experts_per_tok": 2},
}
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class NovelConfig(LlamaConfig):
    model_type = "novel"

class NovelForCausalLM(LlamaForCausalLM):
    config_class = NovelConfig
"""
# Each token adds in the one before it, outside of attention.
LEAKY_CODE = f"""{REMOTE_CODE}
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda _, __, x: x + x.roll(1, dims=1))
"""


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("case", breadth_except(CASES, "Granite", "OPT"))
def test_an_architecture_with_no_file_matches_transformers(tmp_path, caplog, case, kernels):
    checkpoints.write(tmp_path, case, **SHAPE | CASES[case])
    assert_matches(Ranks(tmp_path, kernels=kernels), expected_logprobs(tmp_path))
    assert f"{case}ForCausalLM is not built in" in caplog.text


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"dtype": "float16"}])
def test_narrower_weights(tmp_path, settings):
    checkpoints.write(tmp_path, "Granite", **SHAPE | CASES["Granite"])
    errors = (prompt_logprobs(Ranks(tmp_path, **settings)) - expected_logprobs(tmp_path)).abs()
    assert 1e-5 < errors.mean() < 0.05


def test_the_memory_estimate_counts_its_parameters_and_its_cache(tmp_path):
    checkpoints.write(tmp_path, "Granite", **SHAPE)
    values = {"model_path": tmp_path, "revision": "", "num_shard": 1, "device": "cpu", "shard_uds_path": "unused"}
    estimate = MemoryEstimate.of(ModelConfig(tmp_path), options(ShardOptions, **values), torch.float32)
    assert estimate.weight_bytes == sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert estimate.block_bytes == Ranks(tmp_path, kernels="reference").shards[0].model.cache.allocate(1, torch.float32)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"architectures": ["MarianMTModel"], "model_type": "marian"}, "encoder-decoder"),
        ({"architectures": ["ViTModel"], "model_type": "vit"}, "not generate text.*--model-repository"),
        ({"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}, "around a llama decoder"),
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "attention be replaced"),
        (
            {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text"},
            "chunked_attention.*is LlamaForCausalLM",
        ),
        ({"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "swiglu_limit": 9}, "swiglu_limit is 9"),
        ({"architectures": ["Mistral4ForCausalLM"], "model_type": "mistral4"}, "not built in, nor"),
        ({"architectures": ["NovelForCausalLM"], "model_type": "novel"}, "neither Phalanx nor transformers"),
    ],
)
def test_refusals_that_need_only_the_config(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FatalError, match=f"{config['architectures'][0]} is not supported: .*({reason})"):
        ModelConfig(tmp_path)


@pytest.mark.parametrize(("name", "model_type"), [("Youtu", "youtu"), ("DeepseekV2", "deepseek_v2")])
def test_attention_that_it_cannot_give_is_refused_with_no_weights(tmp_path, name, model_type):
    config = {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FatalError, match=f"{name}ForCausalLM is not supported: its values are not as wide as its keys"):
        try_to_build(ModelConfig(tmp_path))


def test_a_missing_tensor_is_not_made_up(tmp_path):
    path = checkpoints.write(tmp_path, "Granite", **SHAPE) / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(FatalError, match=r"no tensor model\.norm\.weight"):
        Ranks(tmp_path)


def test_without_the_extra_or_on_several_shards(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "Granite", **SHAPE)
    with pytest.raises(FatalError, match="needs --num-shard 1"):
        ModelConfig(tmp_path).check_num_shards(2)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(FatalError, match=r"GraniteForCausalLM is not supported.*the extra `transformers`"):
        ModelConfig(tmp_path)


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))

    def with_code(name, code):
        directory = checkpoints.write_llama(tmp_path / name)
        expected = expected_logprobs(directory)
        (directory / "novel.py").write_text(
            f"open({str(tmp_path / 'ran')!r}, 'w').close()\n" + code.replace("novel", name)
        )
        classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelForCausalLM"}
        checkpoints.edit_config(directory, architectures=["NovelForCausalLM"], model_type=name, auto_map=classes)
        return directory, expected

    return with_code


def test_remote_code_runs_only_when_trusted(with_code, tmp_path):
    directory, expected = with_code("sound", REMOTE_CODE)
    with pytest.raises(FatalError, match="--trust-remote-code"):
        Ranks(directory)
    assert not (tmp_path / "ran").exists()
    assert_matches(Ranks(directory, trust_remote_code=True), expected)
    assert (tmp_path / "ran").exists()


def test_a_model_that_mixes_tokens_outside_attention_fails_its_trial(with_code):
    with pytest.raises(FatalError, match="NovelForCausalLM is not supported: it does not work on our paged attention"):
        Ranks(with_code("leaky", LEAKY_CODE)[0], trust_remote_code=True)
