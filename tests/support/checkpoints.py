"""Tiny random checkpoints, written by transformers, and tokenizers to go with them."""

import json
from copy import deepcopy

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

CORPUS = ["the capital of France is Paris, and the sky is blue", "def main():\n    return the answer"] * 20
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIALS = ["<s>", "</s>", "<|start|>"]
BOS, EOS, START = range(3)
TOKENIZER_SIZE = 290


def write_tokenizer(directory, style="byte-level", template=TEMPLATE, more_specials=()):
    if style == "byte-level":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=TOKENIZER_SIZE, special_tokens=SPECIALS, initial_alphabet=alphabet)
        tokenizer.train_from_iterator(CORPUS, trainer)
    else:
        merges = [("▁", "▁"), ("▁▁", "▁▁"), ("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "a")]
        pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
        vocab = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
        tokenizer = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        tokenizer.add_special_tokens(SPECIALS)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        )
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(list(more_specials))
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


# Nothing divides by 2 or 4, and the vocabulary is padded beyond the tokenizer's.
SHAPE = {
    "vocab_size": TOKENIZER_SIZE + 11,
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 23}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 2, "num_heads": 1, "out_hidden_size": 54}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 25}
_TOWERS = {"Mistral3": VISION, "Gemma4": None, "Qwen3_5": _QWEN_VISION, "Qwen3_5Moe": _QWEN_VISION}
_TOWERS |= {"Qwen3VL": _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}}
_TOWERS |= dict.fromkeys(("Gemma3", "Idefics3", "SmolVLM"), VISION | {"patch_size": 4})


def write(directory, family, outer=(), **overrides):
    """`family` names a config class of transformers. An override of None also takes a field out of SHAPE.

    `outer` is for the config around a multimodal model's text config.
    """
    fields = {key: value for key, value in (SHAPE | overrides).items() if value is not None or key not in SHAPE}
    fields = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None} | deepcopy(fields)
    if family in _TOWERS:
        fields = {"text_config": fields, "vision_config": deepcopy(_TOWERS[family]), **dict(outer)}
        fields |= {"pad_token_id": 0} if family in ("Idefics3", "SmolVLM") else {}
    return _write(directory, getattr(transformers, f"{family}Config")(**fields))


def write_llama(directory, **overrides):
    return write(directory, "Llama", **overrides)


def write_gpt2(directory, **overrides):
    shape = {"vocab_size": TOKENIZER_SIZE + 1, "n_embd": 50, "n_layer": 2, "n_head": 5, "n_positions": 256}
    return _write(directory, transformers.GPT2Config(**shape | overrides, bos_token_id=BOS, eos_token_id=EOS))


def _auto_class(config):
    has_towers = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM


def _write(directory, config):
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    with torch.no_grad():  # large enough that a wrong position, mask or bias shows
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0, 0.2)
        for name, tensor in model.state_dict().items():
            if name.endswith(("layer_scalar", "per_expert_scale", "router.scale", "e_score_correction_bias")):
                tensor.normal_(1.0, 0.2)
            elif name.endswith("A_log"):  # from memories that last a token to those that outlast the prompts
                tensor.uniform_(-6, 0)
    model.save_pretrained(directory)
    return write_tokenizer(directory)


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_reference(directory):
    return (
        _auto_class(transformers.AutoConfig.from_pretrained(directory))
        .from_pretrained(
            directory,
            dtype=torch.float32,
            attn_implementation="eager",  # the only one with soft caps
            experts_implementation="eager",  # the only one for odd widths
        )
        .eval()
    )


@torch.inference_mode()
def reference_logprobs(model, token_ids, vocab_size=None):
    """[tokens, vocabulary]: row i is for the token after token i."""
    return model(torch.tensor([token_ids])).logits[0, :, :vocab_size].log_softmax(dim=1)
