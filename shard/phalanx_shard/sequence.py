"""What a shard remembers of a sequence. The router can rebuild all of it."""

from array import array

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.batch import Chunk
from phalanx_shard.sampling.grammar import Constraint, Grammars


class SequenceState:
    def __init__(self, admission: pb.Admission, grammars: Grammars) -> None:
        self.admission = admission.id
        self.token_ids = list(admission.token_ids)
        self.prompt_tokens = admission.prompt_tokens
        self.computed_tokens = admission.computed_tokens
        self.blocks = array("i", admission.blocks)
        self.settings = admission.sampling
        self.wants_prompt_logprobs = admission.prompt_logprobs
        grammar = self.settings.grammar
        self.constraint = Constraint(grammars, grammar, self.prompt_tokens) if grammar else None

    def advance(self, num_tokens: int) -> Chunk:
        """Count the next tokens as computed, and return them."""
        first = self.computed_tokens
        self.computed_tokens += num_tokens
        return Chunk(self.token_ids[first : self.computed_tokens], first, self.blocks)

    @property
    def is_caught_up(self) -> bool:
        return self.computed_tokens == len(self.token_ids)
