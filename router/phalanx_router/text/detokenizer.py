"""Incremental detokenization: turns a stream of token ids into final text, and finds stop strings."""

import codecs
from collections.abc import Container, Sequence

from phalanx_router.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_STAND_INS = range(0xD800, 0xE000)  # no decoded text has a surrogate


class Detokenizer:
    """Holds text back only while a character is incomplete or a stop string may be starting.

    Special tokens add no text, except for those in `shown_ids`. One that a stop string spells is still seen by that:
    until the stops have been looked for, a character stands in for it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        shown_ids: Container[int] = (),
        is_fresh_text: bool = False,
    ) -> None:
        self.matched_stop: str | None = None
        self._tokenizer, self._shown_ids, self._keep_stop = tokenizer, shown_ids, keep_stop
        self._decoder = _Utf8Decoder(errors="replace")
        self._is_at_start = is_fresh_text
        self._held = ""  # may be the start of a stop string; with keep_stop it has been given out already
        spelled = (each for stop in stops for each in tokenizer.guard.special_ids_in(stop) if each not in shown_ids)
        self._stand_ins = dict(zip(dict.fromkeys(spelled), map(chr, _STAND_INS), strict=False))
        self._stops = {spelling: stop for stop in stops for spelling in (stop, self._with_stand_ins(stop))}
        self.has_stand_ins = bool(self._stand_ins)

    @property
    def is_inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token_id: int | None, *, last: bool = False, may_stop: bool = True) -> str:
        """Return the text that has become final. Nothing may be pushed once `matched_stop` is set."""
        text = self.cut(self.decode(token_id, last), last, may_stop)
        return self.visible(text) if self.has_stand_ins else text

    def decode(self, token_id: int | None, last: bool) -> str:
        if token_id is None or (token_id in self._tokenizer.special_ids and token_id not in self._shown_ids):
            return self._decoder.decode(b"", last) + self._stand_ins.get(-1 if token_id is None else token_id, "")
        is_first, self._is_at_start = self._is_at_start, False
        return self._decoder.decode(
            (self._tokenizer.first_bytes if is_first else self._tokenizer.token_bytes)(token_id), last
        )

    def cut(self, text: str, last: bool, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        text, known = self._held + text, len(self._held)
        # The match that ends first wins, as it would have if the text had come a character at a time.
        starts = ((stop, text.find(stop, max(0, known - len(stop) + 1))) for stop in self._stops if may_stop)
        if matches := [(start + len(stop), start, stop) for stop, start in starts if start >= 0]:
            end, start, stop = min(matches)
            self.matched_stop = self._stops[stop]
            if not self._keep_stop:
                return text[:start]
            rest = text[known:end]
            for token_id, stand_in in self._stand_ins.items():
                rest = rest.replace(stand_in, self._tokenizer.token_text(token_id)) if stand_in in stop else rest
            return rest
        safe = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[known:] if self._keep_stop else text[:safe]

    def visible(self, text: str) -> str:
        return text.encode(errors="ignore").decode()

    def _with_stand_ins(self, stop: str) -> str:
        for token_id, stand_in in self._stand_ins.items():
            stop = stop.replace(self._tokenizer.token_text(token_id), stand_in)
        return stop


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of the text that could grow into the stop string begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
