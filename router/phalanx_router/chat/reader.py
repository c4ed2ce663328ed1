"""Turns the tokens of one chat answer into events."""

from collections.abc import Sequence
from dataclasses import replace

from phalanx_router.chat.codec import AnswerPlan
from phalanx_router.chat.parser import AnswerParser
from phalanx_router.chat.types import CallStart, ChatEvent
from phalanx_router.text.detokenizer import Detokenizer
from phalanx_router.text.tokenizer import Tokenizer


class AnswerReader:
    def __init__(
        self, plan: AnswerPlan, tokenizer: Tokenizer, stops: Sequence[str] = (), keep_stop: bool = False
    ) -> None:
        self.detokenizer = Detokenizer(tokenizer, stops, keep_stop, plan.shown_ids, plan.is_fresh_text)
        self.num_reasoning_tokens = 0
        self._plan, self._may_stop = plan, True
        self._parser = AnswerParser(plan.rules, self._cut_at_stops)

    @property
    def has_whole_calls(self) -> bool:
        return self._parser.has_whole_calls

    def push(
        self, token_id: int | None, last: bool = False, was_cut: bool = False, may_stop: bool = True
    ) -> list[ChatEvent]:
        self._may_stop, was_reasoning = may_stop, self._parser.is_reasoning
        events = self._parser.push(self.detokenizer.decode(token_id, last), last, was_cut)
        self.num_reasoning_tokens += was_reasoning or self._parser.is_reasoning
        if not self.detokenizer.has_stand_ins:
            return events
        shown = (
            each if isinstance(each, CallStart) else replace(each, text=self.detokenizer.visible(each.text))
            for each in events
        )
        return [each for each in shown if isinstance(each, CallStart) or each.text]

    def forced_ids(self) -> list[int]:
        """The tokens that end the reasoning, once it has reached its limit."""
        limit = self._plan.max_reasoning_tokens
        is_due = limit is not None and self.num_reasoning_tokens >= limit and self._parser.can_close_reasoning
        return self._plan.closing_ids if is_due and not self.detokenizer.is_inside_character else []

    def _cut_at_stops(self, text: str, last: bool) -> tuple[str, bool]:
        return self.detokenizer.cut(text, last, self._may_stop), self.detokenizer.matched_stop is not None
