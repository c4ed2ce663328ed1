"""Incremental detokenization: turns a stream of token ids into final text, and finds stop strings."""

import codecs
from collections.abc import Sequence

from phalanx_router.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds text back only while a character is incomplete or a stop string may be starting."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), keep_stop: bool = False, shown: Sequence[str] = ()
    ) -> None:
        """Special tokens add no text, except for those named in `shown`."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._decoder = _Utf8Decoder(errors="replace")
        self._stops = tuple(stops)
        self._keep_stop = keep_stop
        self._silent_ids = tokenizer.special_ids - tokenizer.ids_of(shown) if shown else tokenizer.special_ids
        self._held = ""  # may be the start of a stop string; with keep_stop it has been given out already

    def push(self, token_id: int | None, *, last: bool = False) -> str:
        """Return the text that has become final. Nothing may be pushed once `stopped` is set."""
        silent = token_id is None or token_id in self._silent_ids
        text = self._decoder.decode(b"" if silent else self._tokenizer.token_bytes(token_id), last)
        if not self._stops:
            return text
        text, known = self._held + text, len(self._held)
        # The match that ends first wins, as it would have if the text had come a character at a time.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            end, start = min(matches)
            return text[known:end] if self._keep_stop else text[:start]
        safe = len(text) if last else possible_start(text, self._stops)
        self._held = text[safe:]
        return text[known:] if self._keep_stop else text[:safe]


def possible_start(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of the text that could grow into one of the markers begins."""
    return min(_possible_start(text, marker) for marker in markers)


def _possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
