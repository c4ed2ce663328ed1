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


class Row(NamedTuple):
    """The position after a sequence's known tokens and so many of its draft."""

    sequence: SequenceState
    guessed_tokens: int


class Scored(NamedTuple):
    token_id: int
    logprob: float
    alternatives: pb.Alternatives | None
    error: str | None


def uniform(seed: int, position: int) -> float:
    """The random number for a position, in [0, 1) and exact in float32. There is no generator state to share."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample(kernels: Kernels, logits: Tensor, rows: Sequence[Row]) -> list[Scored]:
    """Draw a token from each row of logits, which may be overwritten."""
    adjusted, errors = logits, {}
    for index, row in enumerate(rows):
        if row.sequence.constraint or changes_logits(row.sequence.settings):
            if adjusted is logits:
                adjusted = logits.clone()
            errors[index] = _adjust_row(adjusted[index], row)
    draws = torch.tensor([_draw(row) for row in rows], dtype=torch.float32, device=logits.device)
    token_ids, scores = kernels.sample(adjusted, draws)
    for index, row in enumerate(rows):
        if row.sequence.settings.processed_logprobs:
            logits[index] = scores[index]
    results = score(kernels, logits, token_ids, [row.sequence.settings.top_logprobs for row in rows])
    for index, error in errors.items():
        results[index] = results[index]._replace(error=error or results[index].error)
    return results


def _adjust_row(logits: Tensor, row: Row) -> str | None:
    """Returns what went wrong, since one request's settings must not cost the others their step."""
    sequence = row.sequence
    token_ids = sequence.token_ids + sequence.draft[: row.guessed_tokens]
    try:
        adjust(logits, sequence.settings, token_ids, sequence.prompt_tokens)
        if sequence.constraint:
            sequence.constraint.apply(logits, token_ids)
    except GrammarError as error:
        return f"the grammar {error}"
    except Exception as error:
        logger.exception("adjusting a sequence's logits failed")
        return f"sampling failed: {type(error).__name__}"
    return None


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


def _draw(row: Row) -> Draw:
    settings, position = row.sequence.settings, len(row.sequence.token_ids) + row.guessed_tokens
    number = uniform(settings.seed, position) if settings.temperature else 0.0
    return Draw(settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.typical_p, number)
