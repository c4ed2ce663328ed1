"""GGUF files made from tiny checkpoints as llama.cpp's converter makes them, each with a dequantized twin."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from safetensors.torch import load_file, save_file

from tests.support import checkpoints

# Rows are whole blocks of the K types, which three shards cut inside a block.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 32}
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"gpt_neox": "gptneox"}
_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")


def stored_as(values, type_name, seed=0):
    """Bytes of this type. The library cannot round to every type, so the others get random blocks of a fitting size."""
    kind = GGMLQuantizationType[type_name]
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(256, size=(values.size // size, num_bytes), dtype=np.uint8)
    start, stop = {"Q2_K": (80, 84), "Q3_K": (108, 110), "Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210)}.get(
        type_name, (0, 2)
    )
    scales = blocks[:, start:stop].view(np.float16)
    scales[:] = [1, {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(type_name)][: scales.shape[1]]  # centred on 0
    scales[:] = scales * (values.std() / gguf.dequantize(blocks, kind).std(axis=1, keepdims=True))
    return blocks.reshape(*values.shape[:-1], -1)


def add_vocabulary(writer, directory, vocab_size=0, pre="gpt-2"):
    spec = json.loads((directory / "tokenizer.json").read_text())
    added = {token["content"]: token for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    is_sentencepiece = spec["model"].get("byte_fallback")

    def type_of(token):
        if token in added:
            return TokenType.CONTROL if added[token]["special"] else TokenType.USER_DEFINED
        return TokenType.BYTE if is_sentencepiece and token.startswith("<0x") else TokenType.NORMAL

    padding = [f"[PAD{token_id}]" for token_id in range(len(tokens), vocab_size)]
    writer.add_token_list(tokens + padding)
    writer.add_token_types([*map(type_of, tokens), *[TokenType.UNUSED] * len(padding)])
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    if is_sentencepiece:
        writer.add_token_scores([-float(token_id) for token_id in range(len(tokens + padding))])
    else:
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in spec["model"]["merges"]])
    config = json.loads((directory / "config.json").read_text())
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(json.loads((directory / "tokenizer_config.json").read_text())["chat_template"])


def _add_config(writer, config):
    def field(*names):
        return next((value for name in names if (value := getattr(config, name, None)) is not None), None)

    heads = config.num_attention_heads
    head_size, rope = field("head_dim") or config.hidden_size // heads, field("rope_parameters") or {}
    if "full_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    for add, value in {
        writer.add_context_length: field("max_position_embeddings") or 2048,
        writer.add_embedding_length: config.hidden_size,
        writer.add_block_count: config.num_hidden_layers,
        writer.add_feed_forward_length: field("n_inner", "intermediate_size") or 4 * config.hidden_size,
        writer.add_head_count: heads,
        writer.add_head_count_kv: field("num_key_value_heads"),
        writer.add_key_length: field("head_dim"),
        writer.add_value_length: field("head_dim"),
        writer.add_layer_norm_rms_eps: field("rms_norm_eps"),
        writer.add_layer_norm_eps: field("layer_norm_eps", "layer_norm_epsilon"),
        writer.add_sliding_window: field("sliding_window"),
        writer.add_attn_logit_softcapping: field("attn_logit_softcapping"),
        writer.add_final_logit_softcapping: field("final_logit_softcapping"),
        writer.add_expert_count: field("num_local_experts"),
        writer.add_expert_used_count: field("num_experts_per_tok"),
        writer.add_expert_feed_forward_length: field("moe_intermediate_size"),
        writer.add_parallel_residual: field("use_parallel_residual"),
        writer.add_rope_freq_base: rope.get("rope_theta"),
        writer.add_rope_dimension_count: int(head_size * rope.get("partial_rotary_factor", 1)) if rope else None,
    }.items():
        if value is not None:
            add(value)
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_rope_factors(writer, model):
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = rope["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False, dtype=np.float32)
        writer.add_tensor("rope_freqs.weight", plain / scaled)
    elif rope.get("rope_type") == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in ("short", "long"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))


def _order_of_rows(architecture, name, count, config):
    """For each row in the file, the checkpoint's row."""
    rows = np.arange(count)
    if architecture == "llama" and re.search("[qk]_proj", name):
        return rows.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
    if "query_key_value" in name:
        return rows.reshape(config.num_attention_heads, 3, -1).swapaxes(0, 1).ravel()
    return rows


def convert(source, path, type_of=lambda name: "F32", edit=lambda writer: None, **writer_options):
    """Writes the file, whose matrices get their types by their GGUF names. Returns the twin's directory."""
    model, tensors = checkpoints.load_reference(source), load_file(source / "model.safetensors")
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_config(writer, config)
    _add_rope_factors(writer, model)
    add_vocabulary(writer, source, config.vocab_size)

    [number] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, members = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for name in sorted(tensors):
        plain = _EXPERT.sub("", name).replace(
            "model.layers", "layers" if "sparse_moe.experts" in name else "model.layers"
        )
        plain = plain.replace("block_sparse_moe.experts", "feed_forward.experts")
        plain = plain.removeprefix("transformer.") if architecture == "bloom" else plain
        members.setdefault(names.get_name(plain, try_suffixes=(".weight", ".bias")), []).append(name)
    for seed, (gguf_name, group) in enumerate(members.items()):
        # GPT-2 keeps its linear layers as [inputs, outputs]. These are views, so the twin is written through them.
        views = [tensors[name].T if re.search(r"\.c_\w+\.weight", name) else tensors[name] for name in group]
        rows = _order_of_rows(architecture, group[0], len(views[0]), config)
        added = float(architecture.startswith("gemma") and gguf_name.endswith("norm.weight"))
        values = np.stack([view.numpy()[rows] + added for view in views])
        type_name = type_of(gguf_name) if values.ndim == 3 and "gate_inp" not in gguf_name else "F32"
        kind, stored = GGMLQuantizationType[type_name], stored_as(values, type_name, seed)
        writer.add_tensor(gguf_name, stored if len(group) > 1 else stored[0], raw_dtype=kind)
        for view, dequantized in zip(views, gguf.dequantize(stored, kind), strict=True):
            view[rows] = torch.from_numpy(dequantized - added)
    edit(writer)
    finish(writer)
    twin = shutil.copytree(source, path.with_suffix(".twin"), dirs_exist_ok=True)
    save_file(tensors, twin / "model.safetensors")
    return twin


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(directory, family="Llama", **overrides):
    """A checkpoint to convert. Its weights are smaller than usual, as its rows are longer."""
    checkpoints.write(directory, family, **SHAPE | overrides)
    tensors = load_file(directory / "model.safetensors")
    save_file(
        {name: each / 2 if each.dim() > 1 else each for name, each in tensors.items()}, directory / "model.safetensors"
    )
    return directory


def like_q4_k_m(name):
    return "Q6_K" if re.search("attn_v|ffn_down|^output", name) else "Q4_K"
