"""Drawing a batch's next tokens, and scoring tokens that are already known."""

import hashlib
import logging
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.grammars import GrammarError
from phalanx_shard.kernels.interface import Draw, Kernels
from phalanx_shard.sampling.adjust import adjust, changes_logits
from phalanx_shard.sequence import SequenceState

logger = logging.getLogger(__name__)

NOT_FINITE = "the model's output was not finite"


class Scored(NamedTuple):
    token_id: int
    logprob: float
    alternatives: pb.Alternatives | None
    error: str | None


def uniform(seed: int, position: int) -> float:
    """The random number for a position, in [0, 1) and exact in float32. There is no generator state to share."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample(kernels: Kernels, logits: Tensor, sequences: Sequence[SequenceState]) -> list[Scored]:
    """Draw each sequence's next token from its row of logits, which may be overwritten."""
    adjusted, errors = logits, {}
    for row, sequence in enumerate(sequences):
        if sequence.constraint or changes_logits(sequence.settings):
            if adjusted is logits:
                adjusted = logits.clone()
            try:
                adjust(adjusted[row], sequence.settings, sequence.token_ids, sequence.prompt_tokens)
                if sequence.constraint:
                    sequence.constraint.apply(adjusted[row], sequence.token_ids)
            except GrammarError as error:
                errors[row] = f"the grammar {error}"
            except Exception as error:  # one request's settings must not cost the others their step
                logger.exception("adjusting a sequence's logits failed")
                errors[row] = f"sampling failed: {type(error).__name__}"
    draws = torch.tensor([_draw(sequence) for sequence in sequences], dtype=torch.float32, device=logits.device)
    token_ids, scores = kernels.sample(adjusted, draws)
    for row, sequence in enumerate(sequences):
        if sequence.settings.processed_logprobs:
            logits[row] = scores[row]
    results = score(kernels, logits, token_ids, [sequence.settings.top_logprobs for sequence in sequences])
    for row, message in errors.items():
        results[row] = results[row]._replace(error=message)
    return results


def score(kernels: Kernels, logits: Tensor, token_ids: Tensor, top_ns: Sequence[int]) -> list[Scored]:
    chosen, top_ids, top = (part.tolist() for part in kernels.logprobs(logits, token_ids, max(top_ns)))
    return [
        Scored(
            token_id,
            logprob,
            _alternatives(ids, values[:top_n]) if top_n else None,
            None if math.isfinite(logprob) else NOT_FINITE,
        )
        for token_id, logprob, ids, values, top_n in zip(token_ids.tolist(), chosen, top_ids, top, top_ns, strict=True)
    ]


def _alternatives(token_ids: list[int], logprobs: list[float]) -> pb.Alternatives:
    possible = [logprob for logprob in logprobs if logprob > -math.inf]
    return pb.Alternatives(token_ids=token_ids[: len(possible)], logprobs=possible)


def _draw(sequence: SequenceState) -> Draw:
    settings = sequence.settings
    number = uniform(settings.seed, len(sequence.token_ids)) if settings.temperature else 0.0
    return Draw(settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.typical_p, number)
