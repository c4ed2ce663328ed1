"""Escapes the special tokens that a user types in a chat, so that they are encoded as plain text.

Before rendering, each one in the conversation is replaced by a secret marker. Any that the rendered text then has
come from the template. The two kinds trade places, and a copy of the tokenizer that knows the markers as tokens,
and the real names as plain text, encodes the result in one piece, with the original's rules about spaces.

A text that ends with the start of one, which the template could complete, gets a marker that stands for nothing.
"""

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers


class ControlTokenGuard:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._specials = {token_id: token for token_id, token in added.items() if token.special}
        # Digits come through a template's filters (tojson, upper, trim) unchanged.
        self._secret = f"{secrets.randbelow(10**30):030d}"
        markers = {token.content: f"{self._secret}{token_id:09d}" for token_id, token in self._specials.items()}
        self._nothing = self._secret + "9" * 9
        self._partners = markers | {marker: name for name, marker in markers.items()} | {self._nothing: ""}
        # Words are left alone, since templates compare them with roles and keys.
        tags = [name for name in markers if re.match(r"[^\w\s]", name)]
        self._starts = {name[:length] for name in tags for length in range(1, len(name))}
        self._starts |= {name[1:-1] for name in tags if re.match(r"[^\w\s]", name[1:-1])}  # for a key in <...>
        self._first_signs = {start[0] for start in self._starts}
        self._longest = max(map(len, tags), default=0)
        names = [re.escape(name) for name in sorted(markers, key=len, reverse=True)]
        self._name_or_marker = re.compile("|".join([*names, self._secret + r"\d{9}"]))

    def disguise(self, value: Any) -> Any:
        """Copy JSON-like data, with markers in place of control tokens."""
        if isinstance(value, str):
            return self._ended(self._swap(value))
        if isinstance(value, Mapping):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disguise(item) for item in value]
        return value

    def special_ids_in(self, text: str) -> list[int]:
        names = self._name_or_marker.findall(text)
        return [token_id for name in names if (token_id := self._tokenizer.token_to_id(name)) is not None]

    def reveal(self, text: str) -> str:
        """Undo `disguise` in a message about the data."""
        return self._swap(text) if self._secret in text else text

    def encode(self, rendered: str) -> list[int]:
        if self._secret not in rendered:
            return list(self._tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids)
        twin, real_ids = self._twin
        [encoding] = twin.encode_batch_fast([self._swap(rendered)], add_special_tokens=False)
        return [real_ids.get(token_id, token_id) for token_id in encoding.ids]

    def encode_with_offsets(self, rendered: str) -> tuple[str, list[tuple[int, tuple[int, int]]]]:
        """The text without markers, and the ids of `encode`, each with its range of characters in that text."""
        if self._secret not in rendered:
            [encoding] = self._tokenizer.encode_batch([rendered], add_special_tokens=False)
            return rendered, list(zip(encoding.ids, encoding.offsets, strict=True))
        (twin, real_ids), swapped = self._twin, self._swap(rendered)
        [encoding] = twin.encode_batch([swapped], add_special_tokens=False)
        tokens, shift = [], 0
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            start += shift
            if token_id in real_ids:
                name = self._specials[real_ids[token_id]].content
                shift += len(name) - len(self._partners[name])
            tokens.append((real_ids.get(token_id, token_id), (start, stop + shift)))
        return re.sub(self._secret + r"\d{9}", lambda match: self._swap(match[0]), swapped), tokens

    def _ended(self, text: str) -> str:
        words = text.rstrip()
        tail = words[max(0, len(words) - self._longest) :]
        if any(sign in self._first_signs and tail[at:] in self._starts for at, sign in enumerate(tail)):
            return words + self._nothing + text[len(words) :]
        return text

    def _swap(self, text: str) -> str:
        return self._name_or_marker.sub(lambda match: self._partners.get(match[0], match[0]), text)

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        twin = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        twin.encode_special_tokens = True
        markers = {
            token_id: tokenizers.AddedToken(
                self._partners[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for token_id, token in self._specials.items()
        }
        twin.add_tokens(list(markers.values()))
        return twin, {twin.token_to_id(marker.content): token_id for token_id, marker in markers.items()}
