"""Turns one sequence's tokens into text deltas: detokenizing, stop strings, chat events and logprobs."""

from collections.abc import Iterable
from typing import Protocol

from opentelemetry.trace import Span

from phalanx.internal import shard_pb2 as pb
from phalanx_router.chat.reader import AnswerReader
from phalanx_router.chat.types import ChatEvent, TextDelta
from phalanx_router.engine.types import Delta, FinishReason, GenerationInput, Token
from phalanx_router.errors import RequestError
from phalanx_router.scheduling.sequence import Sequence
from phalanx_router.text.detokenizer import Detokenizer
from phalanx_router.text.tokenizer import Tokenizer
from phalanx_router.text.validation import ValidatedChoice


class Listener(Protocol):
    """The request that a choice belongs to. None of these may block or raise."""

    def on_scheduled(self) -> Span:
        """A step is about to work on the request. Returns the span that the step belongs under."""

    def on_preempted(self) -> None: ...

    def on_replay(self, cause: str) -> None:
        """The shards have failed, and the next token will come from new ones."""

    def on_delta(self, delta: Delta) -> None: ...

    def on_error(self, error: RequestError) -> None: ...


class Choice:
    def __init__(
        self,
        index: int,
        valid: ValidatedChoice,
        request: GenerationInput,
        caller: int,
        tokenizer: Tokenizer,
        listener: Listener,
    ) -> None:
        self.index = index
        self.valid = valid
        self.listener = listener
        self.sequence = Sequence(
            list(valid.prompt_ids),
            max_tokens=len(valid.prompt_ids) + valid.max_new_tokens,
            reads_cache=not request.prompt_logprobs,  # a cached block has no logits
            max_draft_tokens=valid.max_draft_tokens,
            caller=caller,
            adapter=valid.adapter,
            priority=request.priority,
        )
        self.prompt_tokens = [Token(valid.prompt_ids[0])] if request.prompt_logprobs else []
        self.cached_tokens = 0
        self.is_decode_traced = False
        self.deltas: list[Delta] = []
        self.finish_reason: FinishReason | None = None
        self.is_ahead_of_shards = False  # it has tokens that the model did not write, and must be admitted again
        self._min_new_tokens = request.min_new_tokens
        stops = (tokenizer, request.stop, request.keep_stop_text)
        self._reader = AnswerReader(valid.answer, *stops) if valid.answer else None
        self._detokenizer = self._reader.detokenizer if self._reader else Detokenizer(*stops)

    @property
    def events(self) -> list[ChatEvent]:
        return [event for delta in self.deltas for event in delta.events]

    @property
    def matched_stop(self) -> str | None:
        return self._detokenizer.matched_stop

    @property
    def num_reasoning_tokens(self) -> int:
        return self._reader.num_reasoning_tokens if self._reader else 0

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    @property
    def tokens(self) -> list[Token]:
        return [delta.token for delta in self.deltas if delta.token is not None]

    @property
    def num_output_tokens(self) -> int:
        return len(self.sequence.token_ids) - len(self.valid.prompt_ids)

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob or 0.0 for token in self.tokens) / max(1, self.num_output_tokens)

    @property
    def seed(self) -> int | None:
        return self.valid.sampling.seed if self.valid.sampling.temperature else None

    def admit(self) -> pb.Admission:
        """Describe the sequence to the shards, which know nothing of its earlier admissions."""
        sequence, scores_prompt = self.sequence, not self.sequence.reads_cache
        self.is_ahead_of_shards = False
        if scores_prompt:
            del self.prompt_tokens[1:]
        if not self.deltas:
            self.cached_tokens = sequence.cached_tokens
        return pb.Admission(
            id=sequence.admission,
            token_ids=sequence.token_ids,
            prompt_tokens=len(self.valid.prompt_ids),
            computed_tokens=sequence.cached_tokens,
            blocks=sequence.blocks,
            sampling=self.valid.sampling,
            prompt_logprobs=scores_prompt,
            adapter=sequence.adapter,
        )

    def add_prompt_logprobs(self, scored: pb.PromptLogprobs) -> None:
        for index, logprob in enumerate(scored.logprobs):
            alternatives = as_tokens(scored.alternatives[index]) if scored.alternatives else ()
            self.prompt_tokens.append(Token(self.valid.prompt_ids[len(self.prompt_tokens)], logprob, alternatives))

    def add_token(self, token: Token) -> None:
        """Emit a token, which may set `finish_reason`, and any that the limit on reasoning puts after it."""
        self.sequence.reads_cache = True  # the prompt has been scored by now
        if self.valid.max_new_tokens == 0:
            self._emit(Delta(self.index, None, "", FinishReason.LENGTH))
            return
        self._emit(self._read(token))
        for token_id in self._reader.forced_ids() if self._reader else ():
            if self.finish_reason is None:
                self.is_ahead_of_shards = True
                self._emit(self._read(Token(token_id, logprob=0.0)))

    def _read(self, token: Token) -> Delta:
        self.sequence.token_ids.append(token.id)
        count, reader = self.num_output_tokens, self._reader
        is_end = token.id in self.valid.end_ids
        is_last, may_stop = is_end or count == self.valid.max_new_tokens, count > self._min_new_tokens
        token_id, events = None if is_end else token.id, []
        if reader:
            events = reader.push(token_id, is_last, was_cut=is_last and not is_end, may_stop=may_stop)
            text = "".join([event.text for event in events if isinstance(event, TextDelta)])
        else:
            text = self._detokenizer.push(token_id, last=is_last, may_stop=may_stop)
        if not is_end and self.matched_stop is None:
            reason = FinishReason.LENGTH if is_last else None
        elif reader and reader.has_whole_calls:
            reason = FinishReason.TOOL_CALLS
        else:
            reason = FinishReason.EOS_TOKEN if self.matched_stop is None else FinishReason.STOP_SEQUENCE
        return Delta(self.index, token, text, reason, events)

    def _emit(self, delta: Delta) -> None:
        self.finish_reason = delta.finish_reason
        self.deltas.append(delta)
        self.listener.on_delta(delta)


def as_tokens(alternatives: pb.Alternatives) -> list[Token]:
    pairs: Iterable[tuple[int, float]] = zip(alternatives.token_ids, alternatives.logprobs, strict=True)
    return [Token(token_id, logprob) for token_id, logprob in pairs]
