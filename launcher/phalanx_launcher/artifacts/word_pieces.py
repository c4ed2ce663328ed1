"""Older BERT repositories have only a vocab.txt. It becomes the tokenizer.json that the router reads."""

import json
from pathlib import Path
from typing import Any

from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from phalanx._version import __version__
from phalanx.internal.errors import FatalError
from phalanx.internal.model_files import read_json
from phalanx_launcher.artifacts.derived_files import digest, write_derived

WORD_PIECES, ADDED_TOKENS = "vocab.txt", "added_tokens.json"
# Other classes split words in their own ways first.
_CLASSES = (None, "BertTokenizer", "BertTokenizerFast", "DistilBertTokenizer", "DistilBertTokenizerFast")
_NAMED_TOKENS = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")


def has_word_pieces(directory: Path) -> bool:
    if not (directory / WORD_PIECES).exists():
        return False
    config, named = read_json(directory / "config.json", optional=True), _tokenizer_config(directory)
    classes = {each.get("tokenizer_class") for each in (config, named)}
    return config.get("model_type") in ("bert", "distilbert") and classes <= set(_CLASSES)


def convert_word_pieces(directory: Path, cache: Path) -> Path:
    path, config = directory / WORD_PIECES, _tokenizer_config(directory)
    named = {name: config[name] for name in _NAMED_TOKENS if config.get(name)}
    try:
        pieces = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
        tokenizer = BertWordPieceTokenizer(
            {piece: index for index, piece in enumerate(pieces)},
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            **{name: token["content"] if isinstance(token, dict) else token for name, token in named.items()},
        )
        added = read_json(directory / ADDED_TOKENS, optional=True)
        tokenizer.add_tokens([token for _, token in sorted(zip(added.values(), added, strict=True))])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FatalError(f"{path} is not a valid vocabulary: {error}") from error
    files = {"tokenizer.json": json.loads(tokenizer.to_str()), "tokenizer_config.json": config}
    return write_derived(cache, digest(str(directory)), digest(__version__, files), files)


def _tokenizer_config(directory: Path) -> dict[str, Any]:
    return read_json(directory / "tokenizer_config.json", optional=True)
