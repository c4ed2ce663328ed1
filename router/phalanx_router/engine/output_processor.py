"""Turns one sequence's tokens into text deltas: detokenizing, stop strings, chat events and logprobs."""

from array import array
from typing import Protocol

from opentelemetry.trace import Span

from phalanx.internal import shard_pb2 as pb
from phalanx_router.chat.reader import AnswerReader
from phalanx_router.chat.types import ChatEvent, TextDelta
from phalanx_router.engine.token_log import DeltaLog, TokenLog
from phalanx_router.engine.types import FinishReason, GenerationInput
from phalanx_router.errors import RequestError
from phalanx_router.scheduling.sequence import ImageSpan, Sequence
from phalanx_router.telemetry.decode_trace import DecodeTrace
from phalanx_router.text.detokenizer import Detokenizer
from phalanx_router.text.tokenizer import Tokenizer
from phalanx_router.text.validation import ValidatedChoice


class Listener(Protocol):
    """The request that a choice belongs to. None of these may block or raise."""

    decode_trace: DecodeTrace | None  # if the request is traced

    def on_scheduled(self) -> Span:
        """A step is about to work on the request. Returns the span that the step belongs under."""

    def on_preempted(self) -> None: ...

    def on_replay(self, cause: str) -> None:
        """The shards have failed, and the next token will come from new ones."""

    def on_delta(self, choice: "Choice") -> None:
        """The choice has a new last delta."""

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
        self.stop = request.stop
        self.sequence = Sequence(
            array("i", valid.prompt_ids),
            max_tokens=len(valid.prompt_ids) + valid.max_new_tokens,
            reads_cache=not request.prompt_logprobs,  # a cached block has no logits
            max_draft_tokens=valid.max_draft_tokens,
            caller=caller,
            adapter=valid.adapter,
            priority=request.priority,
            images=[ImageSpan(run.position, run.position + run.tokens, run.key) for run in valid.images.runs],
            keeps_images_whole=valid.images.are_bidirectional,
        )
        self.prompt_tokens = TokenLog()  # if they are scored
        self.cached_tokens = 0
        self.is_decode_traced = False
        self.deltas = DeltaLog(index)
        self.finish_reason: FinishReason | None = None
        self.is_ahead_of_shards = False  # it has tokens that the model did not write, and must be admitted again
        self._min_new_tokens = request.min_new_tokens
        stops = (tokenizer, request.stop, request.keep_stop_text)
        self._reader = AnswerReader(valid.answer, *stops) if valid.answer else None
        self._detokenizer = self._reader.detokenizer if self._reader else Detokenizer(*stops)

    @property
    def events(self) -> list[ChatEvent]:
        return self.deltas.events

    @property
    def matched_stop(self) -> str | None:
        return self._detokenizer.matched_stop

    @property
    def num_reasoning_tokens(self) -> int:
        return self._reader.num_reasoning_tokens if self._reader else 0

    @property
    def text(self) -> str:
        return self.deltas.text

    @property
    def tokens(self) -> TokenLog:
        return self.deltas.tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.sequence.token_ids) - len(self.valid.prompt_ids)

    @property
    def mean_logprob(self) -> float:
        return sum(self.tokens.logprobs) / max(1, self.num_output_tokens)

    @property
    def seed(self) -> int | None:
        return self.valid.sampling.seed if self.valid.sampling.temperature else None

    def admit(self) -> pb.Admission:
        """Describe the sequence to the shards, which know nothing of its earlier admissions."""
        sequence, scores_prompt = self.sequence, not self.sequence.reads_cache
        self.is_ahead_of_shards = False
        if scores_prompt:
            self.prompt_tokens = TokenLog()
            self.prompt_tokens.append(sequence.token_ids[0])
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
            images=self.valid.images.runs,
        )

    def add_prompt_logprobs(self, scored: pb.PromptLogprobs) -> None:
        for index, logprob in enumerate(scored.logprobs):
            alternatives = scored.alternatives[index] if scored.alternatives else None
            self.prompt_tokens.append(self.valid.prompt_ids[len(self.prompt_tokens)], logprob, alternatives)

    def add_token(self, token_id: int, logprob: float, alternatives: pb.Alternatives | None = None) -> None:
        """Emit a token, which may set `finish_reason`, and any that the limit on reasoning puts after it."""
        self.sequence.reads_cache = True  # the prompt has been scored by now
        if self.valid.max_new_tokens == 0:
            self._emit("", [], FinishReason.LENGTH)
            return
        self._add(token_id, logprob, alternatives)
        forced_ids = self._reader.forced_ids() if self._reader else []
        if self.num_output_tokens + len(forced_ids) > self.valid.max_new_tokens:
            return  # half a marker would be read as reasoning
        for forced_id in forced_ids:
            if self.finish_reason is None:
                self.is_ahead_of_shards = True
                self._add(forced_id, logprob=0.0, alternatives=None)

    def _add(self, token_id: int, logprob: float, alternatives: pb.Alternatives | None) -> None:
        self.sequence.token_ids.append(token_id)
        self.deltas.tokens.append(token_id, logprob, alternatives)
        count, reader = self.num_output_tokens, self._reader
        is_end = token_id in self.valid.end_ids
        is_last, may_stop = is_end or count == self.valid.max_new_tokens, count > self._min_new_tokens
        spelled_id, events = None if is_end else token_id, []
        if reader:
            events = reader.push(spelled_id, is_last, was_cut=is_last and not is_end, may_stop=may_stop)
            text = "".join([event.text for event in events if isinstance(event, TextDelta)])
        else:
            text = self._detokenizer.push(spelled_id, last=is_last, may_stop=may_stop)
        if not is_end and self.matched_stop is None:
            reason = FinishReason.LENGTH if is_last else None
        elif reader and reader.has_whole_calls:
            reason = FinishReason.TOOL_CALLS
        else:
            reason = FinishReason.EOS_TOKEN if self.matched_stop is None else FinishReason.STOP_SEQUENCE
        self._emit(text, events, reason)

    def _emit(self, text: str, events: list[ChatEvent], finish_reason: FinishReason | None) -> None:
        self.finish_reason = finish_reason
        self.deltas.append(text, events, finish_reason)
        self.listener.on_delta(self)
