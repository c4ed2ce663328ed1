"""From a GGUF file's vocabulary to a tokenizer.json that gives llama.cpp's ids, a chat template and end tokens."""

import logging
from typing import Any

from gguf import TokenType

from phalanx_launcher.artifacts.gguf.header import GgufHeader
from phalanx_launcher.artifacts.gguf.pre_tokenizers import PRE_TOKENIZERS

logger = logging.getLogger(__name__)

_SPACE = "\u2581"  # SentencePiece's sign for it
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token where its model has several, so llama.cpp knows the others by their text.
_ENDS = {"</s>", "<eos>", "<end_of_turn>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"} | {
    f"<|{name}|>"
    for name in ("endoftext", "end_of_text", "end", "im_end", "eot_id", "eom_id", "fim_pad", "repo_name", "file_sep")
}
_UNSUPPORTED_KEYS = ("normalizer.lowercase", "normalizer.strip_accents", "suppress_tokens", "metaspace.prepend_scheme")


class GgufVocabulary:
    def __init__(self, header: GgufHeader, vocab_size: int) -> None:
        self._header, self._model = header, header.get("tokenizer.ggml.model", str, "none")
        self._pre = self._get("pre", str, "") or "default"
        self._tokens = self._list("tokens", str)
        self._types = self._list("token_type", int, len(self._tokens)) or [TokenType.NORMAL] * len(self._tokens)
        if len(self._tokens) > vocab_size:
            header.refuse(f"it has {len(self._tokens)} tokens, but embeddings for {vocab_size}")
        while self._tokens and self._types[len(self._tokens) - 1] == TokenType.UNUSED:
            self._tokens.pop()  # the converter's padding, which must not be sampled
        self._ids: dict[str, int] = {}
        for token_id, token in enumerate(self._tokens):
            self._ids[token if token and token not in self._ids else f"[EMPTY_{token_id}]"] = token_id
        self._tokens = list(self._ids)

        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        roles = (*_NAMED.values(), "eot", "eom")
        given = {role: self._get(f"{role}_token_id", int, defaults.get(role, -1)) for role in roles}
        self._roles = {role: token_id for role, token_id in given.items() if 0 <= token_id < len(self._tokens)}
        ends = {self._ids[token] for token in _ENDS if token in self._ids}
        for token_id in ends:
            self._types[token_id] = TokenType.CONTROL
        self.end_ids = sorted(ends | {self._roles[role] for role in ("eos", "eot", "eom") if role in self._roles})

    @property
    def problem(self) -> str | None:
        """Why there can be no tokenizer.json."""
        if self._model not in ("gpt2", "llama"):
            return f"has the tokenizer {self._model!r}, and Phalanx reads gpt2 (BPE) and llama (SentencePiece)"
        if self._model == "gpt2" and self._pre not in PRE_TOKENIZERS:
            return f"has the pre-tokenizer {self._pre!r}, and Phalanx knows {', '.join(sorted(PRE_TOKENIZERS))}"
        if keys := [key for key in _UNSUPPORTED_KEYS if self._header.metadata.get(f"tokenizer.ggml.{key}")]:
            return f"sets tokenizer.ggml.{keys[0]}, which Phalanx does not read"
        if not self._tokens or (self._model == "gpt2" and "tokenizer.ggml.merges" not in self._header.metadata):
            return "lacks its tokenizer's tokens or merges"
        return None

    def tokenizer_config(self) -> dict[str, Any]:
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = [{"name": name, "template": self._header.get(key, str, "")} for name, key in keys.items()]
        named = {name: self._tokens[self._roles[role]] for name, role in _NAMED.items() if role in self._roles}
        return named | {"chat_template": [each for each in templates if each["template"]]}

    def tokenizer(self) -> dict[str, Any]:
        parts = self._byte_level() if self._model == "gpt2" else self._sentencepiece()
        parts["model"] |= {"type": "BPE", "vocab": self._ids}
        return {"version": "1.0", "added_tokens": self._added_tokens(), "post_processor": self._framing()} | parts

    def _byte_level(self) -> dict[str, Any]:
        if self._pre == "default":
            logger.warning(f"{self._header.path} names no pre-tokenizer, so its ids may not be those of training")
        pre, ids = PRE_TOKENIZERS[self._pre], self._ids
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(self._list("merges", str)))
        merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
        return {
            "normalizer": {"type": "NFC"} if self._get("normalizer.nfc", bool, False) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": {"merges": merges, "ignore_merges": pre.is_like_llama3},
            "decoder": to_bytes,
        }

    def _sentencepiece(self) -> dict[str, Any]:
        """It joins whichever neighbours make the token with the best score, which is BPE with every such pair.

        Among equal scores, as runs of spaces have, it takes the leftmost. So the token that has begun grows first.
        """
        ids, scores = self._ids, self._list("scores", int | float, len(self._ids)) or [0] * len(self._ids)
        merges = sorted(
            (-scores[token_id], -len(token), -cut, token[:cut], token[cut:])
            for token, token_id in ids.items()
            if not self._is_special(token_id)
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        prefix = [{"type": "Prepend", "prepend": _SPACE}] if self._get("add_space_prefix", bool, True) else []
        escape = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        unescape = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
        unknown = self._tokens[self._roles["unknown"]] if "unknown" in self._roles else None
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, escape]},
            "model": {"merges": [merge[3:] for merge in merges], "byte_fallback": True, "unk_token": unknown},
            "decoder": {"type": "Sequence", "decoders": [unescape, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        }

    def _added_tokens(self) -> list[dict[str, Any]]:
        """No key says that Phi-3's tokens swallow the spaces after them, so that goes by the model's name."""
        name = self._header.get("general.name", str, "").lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        return [
            {"id": token_id, "content": token, "special": self._is_special(token_id), "normalized": False}
            | {"single_word": False, "lstrip": False}
            | {"rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for token, token_id in self._ids.items()
            if self._is_special(token_id) or self._types[token_id] == TokenType.USER_DEFINED
        ]

    def _framing(self) -> dict[str, Any]:
        by_default = {"bos": self._model == "llama" or PRE_TOKENIZERS[self._pre].is_like_llama3, "eos": False}
        used = {
            role: {"id": role, "ids": [self._roles[role]], "tokens": [self._tokens[self._roles[role]]]}
            for role in by_default
            if role in self._roles and self._get(f"add_{role}_token", bool, by_default[role])
        }
        steps = [
            {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}
            for name in ("bos", "A", "eos")
            if name == "A" or name in used
        ]
        return {"type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": used}

    def _is_special(self, token_id: int) -> bool:
        return self._types[token_id] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def _get(self, key: str, kind: type, default: Any) -> Any:
        return self._header.get(f"tokenizer.ggml.{key}", kind, default)

    def _list(self, key: str, kind: Any, least: int = 0) -> list[Any]:
        """Empty if the file has none."""
        values: list[Any] = self._get(key, list, [])
        if values and (not isinstance(values[0], kind) or len(values) < least):
            self._header.refuse(f"tokenizer.ggml.{key} is too short, or of the wrong type")
        return list(values)
