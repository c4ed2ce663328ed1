"""From llama.cpp's tensors to transformers': their names, and what its converter did to them."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import gguf

from phalanx_launcher.artifacts.gguf.architectures import GgufArchitecture
from phalanx_launcher.artifacts.gguf.config import ROPE_TENSORS
from phalanx_launcher.artifacts.gguf.header import GgufHeader
from phalanx_shard.loader.gguf.index import GgufTensor

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def index_tensors(
    header: GgufHeader, architecture: GgufArchitecture, config: Mapping[str, Any]
) -> dict[str, GgufTensor]:
    """Stacked experts, and q, k and v that the converter has fused, are taken apart."""
    size, heads, num_blocks = config["head_dim"], config["num_attention_heads"], config["num_hidden_layers"]
    pairs, by_head = (2, size // 2, 1), (heads, 3, size)
    swaps = {"pairs": {"attn_q": pairs, "attn_k": pairs}, "heads": {"attn_qkv": by_head}, None: {}}

    def pieces(layer: str, stored: GgufTensor) -> Iterator[tuple[str, GgufTensor]]:
        if layer.endswith("_exps"):
            if len(stored.shape) != 3 or stored.shape[0] != config.get("num_experts"):
                header.refuse(f"{stored.name} has shape {list(stored.shape)}, which does not fit its count of experts")
            count, rows, width = stored.shape
            yield from ((layer, each) for each in _split(stored._replace(shape=(count * rows, width)), [rows] * count))
        elif layer == "attn_qkv" and layer not in architecture.inner:
            widths = [heads * size, *[config["num_key_value_heads"] * size] * 2]
            if stored.shape[0] != sum(widths):
                header.refuse(f"{stored.name} has shape {list(stored.shape)}, which does not fit its count of heads")
            yield from zip(("attn_q", "attn_k", "attn_v"), _split(stored, widths), strict=True)
        else:
            yield layer, stored

    index = {}
    for name, whole in header.tensors.items():
        if name in ROPE_TENSORS:
            continue
        block, stem, suffix = match.groups() if (match := _NAME.fullmatch(name)) else (None, "", "")
        names, prefix = (architecture.inner, f"{architecture.block}.{block}.") if block else (architecture.outer, "")
        for number, (layer, stored) in enumerate(pieces(stem, whole)):
            if layer not in names or int(block or 0) >= num_blocks:
                header.refuse(f"a {header.architecture} model of {num_blocks} blocks has no place for {name}")
            index[f"{prefix}{names[layer].format(number)}.{suffix}"] = stored._replace(
                swapped=swaps[architecture.reordered].get(layer, ()),
                added=architecture.norm_offset if layer.endswith("norm") else 0.0,
            )
    return index


def _split(stored: GgufTensor, lengths: list[int]) -> Iterator[GgufTensor]:
    """Along the first axis."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored.type]]
    row_size = math.prod(stored.shape[1:])
    for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        offset = stored.offset + start * row_size // block_size * block_bytes
        yield stored._replace(offset=offset, shape=(length, *stored.shape[1:]))
