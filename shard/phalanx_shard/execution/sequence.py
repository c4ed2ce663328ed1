"""A shard's state for one sequence: tokens, KV cache blocks, sampling state. The router can rebuild all of it."""

from array import array

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.execution.batch import Chunk
from phalanx_shard.sampling.grammar import Constraint, Grammars
from phalanx_shard.sampling.penalties import Penalties, has_penalties
from phalanx_shard.speculative.ngram import NgramProposer


class SequenceState:
    def __init__(self, admission: pb.Admission, grammars: Grammars) -> None:
        self.admission = admission.id
        self.token_ids = list(admission.token_ids)
        self.prompt_tokens = admission.prompt_tokens
        self.computed_tokens = admission.computed_tokens
        self.blocks = array("i", admission.blocks)
        self._adapter = admission.adapter - 1  # which makes the base model NO_ADAPTER
        self.draft: list[int] = []
        self._proposer = NgramProposer()
        self.settings = admission.sampling
        self.wants_prompt_logprobs = admission.prompt_logprobs
        grammar = self.settings.grammar
        self.constraint = Constraint(grammars, grammar, self.prompt_tokens) if grammar else None
        self.penalties = Penalties(self.settings, self.prompt_tokens) if has_penalties(self.settings) else None
        self.adjusts_logits = bool(self.constraint or self.penalties or self.settings.HasField("watermark"))

    def advance(self, num_tokens: int, draft_limit: int) -> Chunk:
        """Count the next tokens as computed, and return them with a draft."""
        self.draft = self._proposer.propose(self.token_ids, draft_limit) if draft_limit else []
        first = self.computed_tokens
        self.computed_tokens += num_tokens
        return Chunk(self.token_ids[first : self.computed_tokens] + self.draft, first, self.blocks, self._adapter)

    def accept(self, sampled: list[int]) -> int:
        """Append the tokens that plain decoding would have sampled too, and return how many those are.

        `sampled` has the token after the last known one, and then the token after each of the draft's.
        """
        matched = next((index for index, token in enumerate(self.draft) if token != sampled[index]), len(self.draft))
        self.token_ids += sampled[: matched + 1]
        self.computed_tokens += matched
        if self.draft:
            self._proposer.learn(len(self.draft), matched)
        return matched + 1

    @property
    def is_caught_up(self) -> bool:
        return self.computed_tokens == len(self.token_ids)
