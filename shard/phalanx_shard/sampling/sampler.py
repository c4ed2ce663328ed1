"""The sampler: draws a batch's next tokens, and computes their logprobs or a prompt's. It never synchronizes."""

import hashlib
import logging
import math
import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx.internal.grammars import GrammarError
from phalanx_shard.execution.sequence import SequenceState
from phalanx_shard.execution.transfers import upload
from phalanx_shard.kernels.interface import Draw, Kernels
from phalanx_shard.sampling.logits_processors import LogitsProcessors

logger = logging.getLogger(__name__)

NOT_FINITE = "the model's output was not finite"


class Row(NamedTuple):
    """The position after a sequence's known tokens and so many of its draft."""

    sequence: SequenceState
    draft_tokens: int


class Scored(NamedTuple):
    token_id: int
    logprob: float
    alternatives: pb.Alternatives | None
    error: str | None


class Scores(NamedTuple):
    """Scored tokens that are still on the device."""

    tensors: tuple[Tensor, ...]  # the token ids, and then their Logprobs
    top_ns: list[int]
    errors: dict[int, str]  # by row

    def unpack(self, values: Iterator[Any]) -> list[Scored]:
        """Takes the next few values, which are its tensors as they were read back."""
        rows = zip(*islice(values, len(self.tensors)), self.top_ns, strict=True)
        return [
            Scored(
                token_id,
                logprob,
                _alternatives(top_ids, top[:top_n]) if top_n else None,
                self.errors.get(row) or (None if math.isfinite(logprob) else NOT_FINITE),
            )
            for row, (token_id, logprob, top_ids, top, top_n) in enumerate(rows)
        ]


def uniform(seed: int, position: int) -> float:
    """The random number for a position, in [0, 1) and exact in float32. There is no generator state to share."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample(kernels: Kernels, logits: Tensor, rows: Sequence[Row]) -> Scores:
    """Draw a token from each row of logits, which may be overwritten."""
    adjusted, errors = _adjust(logits, rows)
    token_ids, scores = kernels.sample(adjusted, upload([_draw(row) for row in rows], np.float32, kernels.device))
    processed = [index for index, row in enumerate(rows) if row.sequence.settings.processed_logprobs]
    if len(processed) == len(rows):
        logits = scores
    elif processed:
        indices = upload(processed, np.int64, kernels.device)
        logits.index_copy_(0, indices, scores.index_select(0, indices))
    top_ns = [row.sequence.settings.top_logprobs for row in rows]
    return Scores((token_ids, *kernels.logprobs(logits, token_ids, max(top_ns))), top_ns, errors)


def score(kernels: Kernels, logits: Tensor, token_ids: list[int], top_n: int) -> Scores:
    ids = upload(token_ids, np.int32, kernels.device)
    return Scores((ids, *kernels.logprobs(logits, ids, top_n)), [top_n] * len(token_ids), {})


def _adjust(logits: Tensor, rows: Sequence[Row]) -> tuple[Tensor, dict[int, str]]:
    """Also returns what went wrong, by row, since one request's settings must not cost the others their step."""
    errors: dict[int, str] = {}
    if not (adjusting := [(index, row) for index, row in enumerate(rows) if row.sequence.adjusts_logits]):
        return logits, errors
    processors = LogitsProcessors(logits.shape[1])
    for index, (sequence, draft_tokens) in adjusting:
        try:
            processors.add(index, sequence, sequence.draft[:draft_tokens])
        except GrammarError as error:
            errors[index] = f"the grammar {error}"
        except Exception as error:
            logger.exception("adjusting a sequence's logits failed")
            errors[index] = f"sampling failed: {type(error).__name__}"
    return processors.applied_to(logits), errors


def _alternatives(token_ids: list[int], logprobs: list[float]) -> pb.Alternatives:
    possible = [logprob for logprob in logprobs if logprob > -math.inf]
    return pb.Alternatives(token_ids=token_ids[: len(possible)], logprobs=possible)


def _draw(row: Row) -> Draw:
    settings, position = row.sequence.settings, len(row.sequence.token_ids) + row.draft_tokens
    number = uniform(settings.seed, position) if settings.temperature else 0.0
    return Draw(settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.typical_p, number)
