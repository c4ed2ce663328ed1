"""Tokenizers that are stored as byte strings in order of rank: Mistral's tekken.json and Kimi's tiktoken.model.

Each becomes a directory with the tokenizer.json and tokenizer_config.json that the router reads.
"""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from phalanx._version import __version__
from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_launcher.artifacts.derived_files import digest, write_derived
from phalanx_router.text.tokenizer import BYTE_OF_CHARACTER

TEKKEN, TIKTOKEN = "tekken.json", "tiktoken.model"

# Files up to version 7 may leave their control tokens to the reader.
_OLDER_CONTROLS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
[TOOL_CONTENT]"""
_TEMPLATE_VERSIONS = ("v7", "v11", "v13")
# Kimi's is in the Python code of its repository.
_CAPITAL, _SMALL = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = [_WORD % f"{_CAPITAL}*{_SMALL}+", _WORD % f"{_CAPITAL}+{_SMALL}*"]
KIMI_PATTERN = "|".join([r"\p{Han}+", *_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
_CHARACTER_OF_BYTE = {byte[0]: character for character, byte in BYTE_OF_CHARACTER.items()}


def find_ranked(directory: Path) -> Path | None:
    """Other models' tiktoken.model files go with other patterns."""
    if (directory / TEKKEN).exists():
        return directory / TEKKEN
    is_kimi = (directory / TIKTOKEN).exists() and read_json(directory / "config.json").get("model_type") == "kimi_k2"
    return directory / TIKTOKEN if is_kimi else None


def convert(path: Path, cache: Path) -> Path:
    """A chat template that comes with the model is kept."""
    directory, config = path.parent, read_json(path.parent / "tokenizer_config.json", optional=True)
    try:
        tokenizer, implied = _from_tekken(path) if path.name == TEKKEN else (_from_kimi(path, config), {})
        own_template = read_json(directory / "chat_template.json", optional=True).get("chat_template")
        config = implied | ({"chat_template": own_template} if own_template else {}) | config
        if (template := directory / "chat_template.jinja").exists():
            config["chat_template"] = template.read_text("utf-8-sig")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FatalError(f"{path} is not a valid tokenizer: {type(error).__name__}: {error}") from error
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
    return write_derived(cache, digest(str(directory)), digest(__version__, files), files)


def _from_tekken(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Control tokens have the first ids, and the file has more ranks than the model uses."""
    stored = read_json(path)
    config, count = stored["config"], stored["config"]["default_num_special_tokens"]
    named = {each["rank"]: each["token_str"] for each in stored.get("special_tokens") or ()}
    named = named or dict(enumerate(_OLDER_CONTROLS.split()))
    controls = {rank: named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)}
    ranked = [base64.b64decode(each["token_bytes"]) for each in stored["vocab"][: config["default_vocab_size"] - count]]
    tokenizer = _byte_level(ranked, count, config["pattern"], controls, special_ids=range(count))
    steps = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    start = {"<s>": {"id": "<s>", "ids": [tokenizer["model"]["vocab"]["<s>"]], "tokens": ["<s>"]}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": steps,
        "pair": steps,
        "special_tokens": start,
    }
    implied = {"bos_token": "<s>", "eos_token": "</s>"}
    if config["version"] in _TEMPLATE_VERSIONS:
        tags = [tag for tag in ("[THINK]", "[/THINK]") if tag in named.values()]
        settings = f"{{% set version, think_tags = {config['version'][1:]}, {tags} %}}"
        implied["chat_template"] = settings + resources.files(__package__).joinpath("tekken.jinja").read_text()
    return tokenizer, implied


def _from_kimi(path: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """A line is a token in base64 and its rank. The added tokens follow those."""
    lines = sorted((int(rank), token) for token, rank in map(bytes.split, path.read_bytes().strip().splitlines()))
    listed = {int(token_id): token for token_id, token in config["added_tokens_decoder"].items()}
    ids = range(len(lines), max(listed) + 1)
    added = {each: listed[each]["content"] if each in listed else f"<|reserved_token_{each}|>" for each in ids}
    special_ids = [each for each in ids if listed.get(each, {}).get("special", True)]
    return _byte_level([base64.b64decode(token) for _, token in lines], 0, KIMI_PATTERN, added, special_ids)


def _byte_level(
    ranked: Sequence[bytes], first_id: int, pattern: str, added: Mapping[int, str], special_ids: Sequence[int]
) -> dict[str, Any]:
    """tiktoken joins whichever neighbours make the token of lowest rank, which is BPE with every such pair."""
    ids = {token.decode("latin-1").translate(_CHARACTER_OF_BYTE): rank for rank, token in enumerate(ranked, first_id)}
    merges = [
        pair
        for token in ids
        for pair in ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        if pair[0] in ids and pair[1] in ids
    ]
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    as_written = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token, "special": token_id in special_ids} | as_written
            for token_id, token in added.items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]},
        "model": {
            "type": "BPE",
            "vocab": ids | {token: token_id for token_id, token in added.items()},
            "merges": merges,
            "ignore_merges": True,
        },
        "decoder": to_bytes,
    }
