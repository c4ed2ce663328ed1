"""Turns one sequence's tokens into text deltas: detokenizing, stop strings and logprobs."""

from collections.abc import Iterable
from typing import Protocol

from opentelemetry.trace import Span

from phalanx.internal import shard_pb2 as pb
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
        self._detokenizer = Detokenizer(tokenizer, request.stop, request.keep_stop_text, request.shown_special_tokens)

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
        """Emit a token, which may set `finish_reason`."""
        self.sequence.reads_cache = True  # the prompt has been scored by now
        if self.valid.max_new_tokens == 0:
            self._emit(None, "", FinishReason.LENGTH)
            return
        self.sequence.token_ids.append(token.id)
        is_end = token.id in self.valid.end_ids
        is_last = is_end or self.num_output_tokens == self.valid.max_new_tokens
        text = self._detokenizer.push(None if is_end else token.id, last=is_last)
        if self._detokenizer.stopped:
            self._emit(token, text, FinishReason.STOP_SEQUENCE)
        else:
            self._emit(token, text, FinishReason.EOS_TOKEN if is_end else FinishReason.LENGTH if is_last else None)

    def _emit(self, token: Token | None, text: str, finish_reason: FinishReason | None) -> None:
        self.finish_reason = finish_reason
        self.deltas.append(Delta(self.index, token, text, finish_reason))
        self.listener.on_delta(self.deltas[-1])


def as_tokens(alternatives: pb.Alternatives) -> list[Token]:
    pairs: Iterable[tuple[int, float]] = zip(alternatives.token_ids, alternatives.logprobs, strict=True)
    return [Token(token_id, logprob) for token_id, logprob in pairs]
