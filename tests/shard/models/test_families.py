import json
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from phalanx.internal.errors import FatalError
from phalanx_shard.loader.config import ModelConfig
from phalanx_shard.models import FAMILIES
from tests.support import checkpoints
from tests.support.families import CASES, GEMMA3, LONGROPE, ORIGINAL, YARN, write_case
from tests.support.logits import PROMPT, assert_matches, expected_logprobs, prompt_logprobs
from tests.support.marks import breadth, breadth_except
from tests.support.ranks import Ranks

# Between them: RoPE and ALiBi, windows, soft caps, QK norm, fused weights, experts, recurrent states and latents.
MARKED_CASES = breadth_except(CASES, "Llama", "Qwen3Moe", "Gemma2", "Bloom", "Qwen3Next", "DeepseekV3")
COMPARED_APART = ("rope_parameters", "tie_word_embeddings")
SETTINGS = {"max_total_tokens": 512}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def written(case):
        directory = write_case(tmp_path_factory.mktemp("family"), case)
        return directory, expected_logprobs(directory)

    return written


@pytest.mark.models
def test_every_family_has_a_case(written):
    assert {ModelConfig(written(case)[0]).architecture for case in CASES} == set(FAMILIES)


@pytest.mark.parametrize("num_shard", [breadth(1), 2, breadth(3)])
@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("case", MARKED_CASES)
def test_a_family_matches_transformers(written, caplog, case, kernels, num_shard):
    directory, expected = written(case)
    assert_matches(Ranks(directory, num_shard, kernels=kernels, **SETTINGS), expected)
    assert "no place" not in caplog.text


@pytest.mark.parametrize(
    ("declared", "model_type", "found"),
    [
        ("BloomModel", "bloom", "BloomForCausalLM"),
        ("LLaMAForCausalLM", "llama", "LlamaForCausalLM"),
        ("LlamaForCausalLM", "mistral", "MistralForCausalLM"),
        ("LlamaForCausalLM", None, "LlamaForCausalLM"),
    ],
)
def test_names_as_checkpoints_have_them(tmp_path, declared, model_type, found):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [declared], "model_type": model_type}))
    assert ModelConfig(tmp_path).family is FAMILIES[found]


def test_code_in_a_checkpoint_matters_only_with_a_model_type_of_its_own(tmp_path):
    config = {"architectures": ["Phi3ForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Phi3ForCausalLM"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "phi3"}))
    assert ModelConfig(tmp_path).family is FAMILIES["Phi3ForCausalLM"]
    checkpoints.edit_config(tmp_path, model_type="novel")
    with pytest.raises(FatalError, match="--trust-remote-code"):
        ModelConfig(tmp_path)


@pytest.mark.parametrize("case", ["Gemma2", "Phi3", "Bloom"])
def test_int8_matches_transformers_with_rounded_weights(written, case):
    directory, _ = written(case)
    model = checkpoints.load_reference(directory)
    for weight in (each.data for each in model.parameters() if each.dim() == 2):
        step = weight.abs().amax(dim=1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)
    assert_matches(Ranks(directory, quantize="int8", **SETTINGS), checkpoints.reference_logprobs(model, PROMPT)[:-1])


@pytest.mark.parametrize("case", MARKED_CASES)
def test_chunks_do_not_change_a_bit(written, case):
    whole, chunked = (Ranks(written(case)[0], **SETTINGS) for _ in range(2))
    assert torch.equal(prompt_logprobs(whole, [200]), prompt_logprobs(chunked, [1, 2, 3, 37, 1, 156]))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_defaults_are_those_of_transformers(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": FAMILIES[architecture].model_type}))
    whole = transformers.AutoConfig.from_pretrained(tmp_path)
    ours, theirs = ModelConfig(tmp_path), whole.get_text_config()
    theirs = theirs.per_layer_config[0] if theirs.is_heterogeneous else theirs
    known = {key: getattr(theirs, key, None) for key in FAMILIES[architecture].defaults}
    known = {key: value for key, value in known.items() if value is not None and key not in COMPARED_APART}
    assert len(known) >= 5
    assert {key: ours.get(key) for key in known} == known
    assert ours.get("tie_word_embeddings", False) == whole.tie_word_embeddings
    rope = getattr(theirs, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    assert {key: ours.rope.get(key, value) for key, value in rope.items()} == rope


@pytest.mark.parametrize("model_type", [family.model_type for family in FAMILIES.values() if family.text_types])
def test_a_text_config_with_no_type_has_the_defaults_of_the_usual_one(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": {"vocab_size": 10**6}}))
    ours, theirs = ModelConfig(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path).text_config
    assert (ours.get("rms_norm_eps"), ours.hidden_size) == (theirs.rms_norm_eps, theirs.hidden_size)


OLDER_SPELLINGS = {
    "Qwen2": {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", "factor": 8.0, **ORIGINAL}},
    "Gemma2": {},
    "Gemma3Text": {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": GEMMA3["rope_scaling"]},
    "Phi3": {
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "su", **{key: LONGROPE[key] for key in ("short_factor", "long_factor")}},
    },
    "GPTNeoX": {"rotary_pct": 0.5, "rotary_emb_base": 10000},
}


@pytest.mark.parametrize("case", breadth_except(OLDER_SPELLINGS, "Gemma2", "Phi3"))
def test_older_spellings(written, tmp_path, case):
    checkpoints.write(tmp_path, case, **CASES[case])
    checkpoints.edit_config(tmp_path, rope_parameters=None, layer_types=None, **OLDER_SPELLINGS[case])
    assert_matches(Ranks(tmp_path, **SETTINGS), written(case)[1])


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [("Bloom", "transformer.", ""), ("Gemma3", "language_model.model.", "model.language_model.")],
)
def test_other_names_for_the_weights(written, tmp_path, case, old, new):
    path = checkpoints.write(tmp_path, case, **CASES[case]) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    assert any(name.startswith(old) for name in weights)
    save_file({name.replace(old, new): tensor for name, tensor in weights.items()}, path)
    assert_matches(Ranks(tmp_path), written(case)[1])


@pytest.mark.parametrize(
    ("scaling", "max_positions", "wanted"),
    [
        ({"rope_type": "linear", "factor": 4.0}, 512, None),
        ({"rope_type": "dynamic", "factor": 4.0}, 512, None),
        ({"rope_type": "dynamic", "factor": 4.0}, 64, len(PROMPT)),
        (YARN, 64, None),
        (YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}, 512, None),
        (LONGROPE | {"original_max_position_embeddings": 256}, 512, None),
    ],
)
def test_rope_scalings(tmp_path, scaling, max_positions, wanted):
    rope = {"rope_theta": 500.0, **scaling}
    checkpoints.write_llama(tmp_path, rope_parameters=rope, head_dim=6, max_position_embeddings=max_positions)
    assert_matches(Ranks(tmp_path, max_total_tokens=wanted), expected_logprobs(tmp_path))


def test_too_many_shards_are_refused_by_the_heads_that_limit_them(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text", "num_attention_heads": 24}))
    with pytest.raises(FatalError, match="16 key heads of linear attention"):
        ModelConfig(tmp_path).check_num_shards(17)


def test_longrope_goes_past_its_original_context_only_when_asked(written):
    contexts = [ModelConfig(written("Phi3")[0], wanted).context_tokens for wanted in (None, 50, 65, 10**6)]
    assert contexts == [64, 64, 65, 512]


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("Bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        ("Gemma3Text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("Gemma4Text", {"per_layer_config": {"1": {"sliding_window": 7}}}, "only the heads, not sliding_window"),
        ("Qwen3", {"is_causal": False}, "is_causal is False"),
        ("Qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "has linear_attention layers"),
        ("Qwen3", {"layer_types": ["full_attention"]}, "an entry for each of 2 layers"),
        ("Mistral", {"sliding_window": "wide"}, "sliding_window must be a positive integer"),
        ("Gemma2", {"attn_logit_softcapping": "50"}, "attn_logit_softcapping must be a number"),
        ("Phi3", {"rope_scaling": {"short_factor": [1], "long_factor": [2]}}, "short_factor must have 3 entries"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, case, changes, message):
    checkpoints.edit_config(checkpoints.write(tmp_path, case, **CASES[case]), **changes)
    with pytest.raises(FatalError, match=message):
        Ranks(tmp_path)
