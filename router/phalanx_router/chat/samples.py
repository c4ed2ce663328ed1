"""What a chat template writes for an answer, cut down to what the model itself would write."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from phalanx_router.chat.formats import Markers
from phalanx_router.chat.patterns import TAG, atoms, common_start, pattern
from phalanx_router.chat.probing import QUESTION, TEXT, USER, Prober
from phalanx_router.chat.types import ChatMessage


class Samples:
    """Every text here begins after the question."""

    def __init__(self, prober: Prober, thinking_on: Mapping[str, Any], end_tokens: Collection[str]) -> None:
        self._prober, self._variables = prober, thinking_on
        self.has_calls = prober.conventions.writes_calls
        self.has_parallel_calls = prober.conventions.writes_parallel_calls
        self.prompt = self.rendered()
        self._header = self.prompt  # what precedes every answer: the generation prompt, less any reasoning markers
        self._reasoning_markers: list[str] = []
        self.closes_every_turn = False
        tail = self.rendered(ChatMessage("assistant", TEXT)).partition(TEXT)[2]
        # If the tokenizer's end tokens are not the template's, the last tag is likely to be one.
        self.guessed_end = "" if any(end in tail for end in end_tokens) else "".join(TAG.findall(tail)[-1:])
        ends = filter(None, [*end_tokens, self.guessed_end])
        self._end = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._after_turn = "".join(self._end.split(tail, maxsplit=1)[1:]).rstrip()

    def set_reasoning(self, reasoning: Markers | None) -> None:
        self._reasoning_markers = [marker.strip() for marker in reasoning or ()]
        self.closes_every_turn = bool(reasoning) and self.prompt.lstrip().startswith(self._reasoning_markers[1])
        for marker in () if self.closes_every_turn else reversed(self._reasoning_markers):
            if self._header.rstrip().endswith(marker):
                self._header = self._header.rstrip().removesuffix(marker)

    def rendered(self, *answer: ChatMessage, variables: Mapping[str, Any] | None = None) -> str:
        chosen = self._variables if variables is None else variables
        return self._prober.render(USER, *answer, **chosen).rpartition(QUESTION)[2]

    def written(self, answer: ChatMessage) -> str:
        """Without an empty reasoning section, and without the end token."""
        turn = self.rendered(answer)
        shared = common_start(turn, self._header)
        if shared.strip() != self._header.strip():  # Command R's has instructions that move to the end
            last = "".join(atoms(self._header.strip())[-1:])
            shared = turn[: turn.index(last) + len(last)] if TAG.fullmatch(last) and last in turn else shared
        text = turn[len(shared) :].rstrip().removesuffix(self._after_turn)
        for marker in self._reasoning_markers:
            if match := pattern(marker).whole.match(text.lstrip()):
                text = text.lstrip()[match.end() :]
        return self._end.split(text, maxsplit=1)[0]
