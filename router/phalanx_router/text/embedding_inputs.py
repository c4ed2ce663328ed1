"""Tokenizes an embedding request's inputs, as sentence-transformers does."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers

from phalanx.internal.errors import FatalError
from phalanx_router.errors import InvalidRequestError
from phalanx_router.text.tokenizer import encode_enough, load_tokenizer


class Tokens(NamedTuple):
    ids: Sequence[int]
    is_truncated: bool = False


class EmbeddingTokenizer:
    def __init__(self, path: Path, max_tokens: int, truncates: bool) -> None:
        self._tokenizer = load_tokenizer(path)
        self._max_tokens, self._truncates = max_tokens, truncates
        self._max_text_tokens = max_tokens - self._tokenizer.num_special_tokens_to_add(False)
        if self._max_text_tokens < 1:
            raise FatalError(f"embedding.max_tokens of {max_tokens} leaves no room beside the tokenizer's own tokens")
        self.vocab_size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1

    def encode(self, inputs: Sequence[str | Sequence[int]]) -> list[Tokens]:
        """Slow enough to need a thread."""
        encoded = []
        for index, given in enumerate(inputs):
            field = f"input.{index}" if len(inputs) > 1 else "input"
            tokens = self._from_text(field, given) if isinstance(given, str) else self._from_ids(field, given)
            if not given or not tokens.ids:
                raise InvalidRequestError(field, "is empty")
            if tokens.is_truncated and not self._truncates:
                raise InvalidRequestError(
                    field,
                    f"has more than the model's {self._max_tokens} tokens; split it, or have the server cut it off "
                    "(embedding.truncate in the model's config)",
                )
            encoded.append(tokens)
        return encoded

    def _from_text(self, field: str, text: str) -> Tokens:
        """A text is cut before its special tokens are added, so that it keeps the last of them."""
        try:
            encoding = encode_enough(self._encode_bare, text.strip(), self._max_text_tokens, from_end=False)
        except Exception as error:  # the library raises nothing more specific
            raise InvalidRequestError(field, f"cannot be tokenized: {error}") from error
        is_truncated = len(encoding) > self._max_text_tokens
        encoding.truncate(self._max_text_tokens)
        return Tokens(self._tokenizer.post_process(encoding).ids, is_truncated)

    def _encode_bare(self, text: str) -> tokenizers.Encoding:
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return encoding

    def _from_ids(self, field: str, ids: Sequence[int]) -> Tokens:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            problem = f"has token ids that are not from this model's tokenizer, whose are 0 to {self.vocab_size - 1}"
            raise InvalidRequestError(field, problem)
        return Tokens(ids[: self._max_tokens], len(ids) > self._max_tokens)
