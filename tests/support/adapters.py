"""Random LoRA adapters, written by PEFT, and what PEFT computes with them."""

import warnings

import peft
import torch

from tests.support.checkpoints import load_reference

# Between them: all layers and only some, ranks that differ within a fused product, and both kinds of scale.
EVERYWHERE = {
    "target_modules": r"(?!.*vision).*\.(\w+_proj|c_attn|c_fc|query_key_value|dense\w*)",
    "r": 4,
    "lora_alpha": 6,
}
PATTERNED = {
    "target_modules": r"(?!.*vision).*\.1\..*(q_proj|v_proj|down_proj|qkv_proj|c_attn|query_key_value)",
    "r": 3,
    "use_rslora": True,
    "rank_pattern": {"v_proj": 17, "c_attn": 5},
    "alpha_pattern": {r"^model\.layers\.1\.self_attn\.q_proj": 2.5, "attn.c_attn": 3},
}


def write_adapter(model_directory, directory, **settings):
    with warnings.catch_warnings(action="ignore"):  # PEFT's, on patterns without a match and on transposed layers
        model = peft.get_peft_model(load_reference(model_directory), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        torch.manual_seed(settings.get("r", 0))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.normal_(0, 0.15)
        model.save_pretrained(directory)
    return directory


def write_pair(model_directory, directory):
    """Their directories by name."""
    kinds = {"everywhere": EVERYWHERE, "patterned": PATTERNED}
    return {name: write_adapter(model_directory, directory / name, **settings) for name, settings in kinds.items()}


def load_adapted(model_directory, directory):
    """The base model itself if there is no directory."""
    model = load_reference(model_directory)
    with warnings.catch_warnings(action="ignore"):
        return model if directory is None else peft.PeftModel.from_pretrained(model, directory).eval()
