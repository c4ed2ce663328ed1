"""The sampler: draws a batch's next tokens, and scores tokens that are already known. It only launches."""

import hashlib
import logging
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx.internal.grammars import GrammarError
from phalanx.internal.protocol import GRAMMAR_FAULT
from phalanx_shard.execution.sequence import Ints, SequenceState, StepWork, with_room
from phalanx_shard.execution.transfers import upload
from phalanx_shard.kernels.interface import Draw, Kernels, Logprobs
from phalanx_shard.sampling.grammar import Constraint, Grammars
from phalanx_shard.sampling.masks import TokenMasks
from phalanx_shard.sampling.penalties import Penalties

logger = logging.getLogger(__name__)

_SETTINGS = np.dtype(
    [
        ("draw", np.float32, len(Draw._fields)),
        ("seed", np.uint64),
        ("top_n", np.int64),
        ("wants_processed", np.bool_),  # logprobs
        ("has_mask", np.bool_),
    ],
    align=True,
)
_TEMPERATURE, _UNIFORM = Draw._fields.index("temperature"), Draw._fields.index("uniform")
_SEED_AND_POSITION = struct.Struct("<QQ")
_BYTE_WORTHS = 256.0 ** -np.arange(1, 4)  # three, so that the number is exact in float32
_EMPTY_HASH = hashlib.blake2b(digest_size=len(_BYTE_WORTHS))  # which is faster to copy than to make


class Scores(NamedTuple):
    """Scored tokens that are still on the device."""

    token_ids: Tensor
    logprobs: Logprobs
    top_ns: Ints  # by row: how many alternatives it has asked for
    errors: dict[int, str]  # by row


def uniforms(seeds: list[int], positions: list[int]) -> NDArray[np.float64]:
    """The random number for each seed and position, in [0, 1). There is no generator state to share."""
    digests = []
    for key in map(_SEED_AND_POSITION.pack, seeds, positions):
        (hashed := _EMPTY_HASH.copy()).update(key)
        digests.append(hashed.digest())
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, len(_BYTE_WORTHS)) @ _BYTE_WORTHS


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self.penalties = Penalties(kernels)
        self._kernels = kernels
        # Both by slot.
        self._settings = np.zeros(1, _SETTINGS)
        self._constraints: dict[int, Constraint | None] = {}

    def admit(self, sequence: SequenceState, grammars: Grammars) -> None:
        given, slot = sequence.settings, sequence.slot
        draw = Draw(given.temperature, given.top_k, given.top_p, given.min_p, given.typical_p, uniform=0)
        has_mask = bool(given.grammar or given.min_tokens) or given.HasField("watermark")
        self._settings = with_room(self._settings, slot)
        self._settings[slot] = (draw, given.seed, given.top_logprobs, given.processed_logprobs, has_mask)
        self._constraints[slot] = Constraint(grammars, given.grammar, sequence.prompt_tokens) if given.grammar else None
        self.penalties.admit(slot, given)

    def sample(self, logits: Tensor, work: StepWork, wait_for_tokens: Callable[[], None]) -> Scores:
        """Draw a token from each sampled row's logits, which may be overwritten.

        `wait_for_tokens` brings the sequences' token ids up to date. It is called only if a row needs that.
        """
        kernels, settings = self._kernels, self._settings.take(work.sampled.slots)
        masked, penalized = settings["has_mask"].nonzero()[0], self.penalties.rows_of(work)
        processed, errors = logits, {}
        if len(masked):
            wait_for_tokens()
        if len(masked) or len(penalized):
            processed = logits.clone(memory_format=torch.contiguous_format)
            errors = self._process(processed, work, masked, penalized)

        token_ids, scores = self._draw(processed, settings, work.sampled.positions)
        if len(penalized):
            self.penalties.count_sampled(token_ids, work, penalized)

        if len(rows := settings["wants_processed"].nonzero()[0]) == len(settings):
            logits = scores
        elif len(rows):
            indices = upload(rows, np.int64, kernels.device)
            logits.index_copy_(0, indices, scores.index_select(0, indices))
        top_ns = settings["top_n"]
        return Scores(token_ids, kernels.logprobs(logits, token_ids, int(top_ns.max())), top_ns, errors)

    def guess(self, logits: Tensor, work: StepWork, depth: int) -> tuple[Tensor, Tensor]:
        """Draw from a draft model's logits as `sample` will, `depth` tokens on. Returns the ids and their logprobs.

        Penalties go by the known tokens alone, which the host must have, and there are no masks.
        """
        if len(penalized := self.penalties.rows_of(work)):
            logits = logits.clone(memory_format=torch.contiguous_format)
            self.penalties.apply(logits, work, penalized)
        token_ids, scores = self._draw(logits, self._settings[work.sampled.slots], work.sampled.positions + depth)
        return token_ids, self._kernels.logprobs(scores, token_ids, 0).chosen

    def score(self, logits: Tensor, token_ids: list[int], top_n: int) -> Scores:
        ids = upload(token_ids, np.int32, self._kernels.device)
        return Scores(ids, self._kernels.logprobs(logits, ids, top_n), np.full(len(token_ids), top_n), {})

    def _draw(self, logits: Tensor, settings: NDArray[np.void], positions: Ints) -> tuple[Tensor, Tensor]:
        draws = settings["draw"]
        if len(random := draws[:, _TEMPERATURE].nonzero()[0]):
            draws[random, _UNIFORM] = uniforms(settings["seed"][random].tolist(), positions[random].tolist())
        return self._kernels.sample(logits, upload(draws, np.float32, self._kernels.device))

    def _process(self, logits: Tensor, work: StepWork, masked: Ints, penalized: Ints) -> dict[int, str]:
        """Returns what went wrong, by row, since one request's settings must not cost the others their step."""
        masks, errors = TokenMasks(logits.shape[1]), {}
        for row in masked.tolist():
            sequence = work.sequences[owner := work.sampled.owners[row]]
            draft = work.drafts.get(owner, [])[: work.sampled.guesses[row]]
            try:
                masks.add(row, sequence, self._constraints[sequence.slot], draft)
            except GrammarError as error:
                errors[row] = f"{GRAMMAR_FAULT}{error}"
            except Exception as error:
                logger.exception("adjusting a sequence's logits failed")
                errors[row] = f"sampling failed: {type(error).__name__}"
        masks.add_watermarks(logits)
        if len(penalized):
            errors |= self.penalties.apply(logits, work, penalized)
        masks.remove_forbidden(logits)
        return errors
