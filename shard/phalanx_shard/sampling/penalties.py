"""Repetition, frequency and presence penalties and logit bias, as sparse changes to a sequence's logits."""

from array import array
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from phalanx.internal import shard_pb2 as pb


class Changes(NamedTuple):
    """Each of these logits is moved towards minus infinity by its factor, and then has its shift added."""

    token_ids: NDArray[np.int64]  # distinct
    factors: NDArray[np.float32]
    shifts: NDArray[np.float32]


def has_penalties(settings: pb.Sampling) -> bool:
    penalised = settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty
    return bool(penalised or settings.logit_bias)


class Penalties:
    """Counts tokens as they come, so that a step's cost does not grow with the sequence."""

    def __init__(self, settings: pb.Sampling, prompt_tokens: int) -> None:
        self._settings, self._prompt_tokens = settings, prompt_tokens
        self._counted_tokens = 0
        self._place_of_token: dict[int, int] = {}
        self._table = array("d")  # four numbers per token: its id, its bias, its counts in prompt and answer
        for token_id, bias in settings.logit_bias.items():
            self._table[self._place(token_id) + 1] = bias

    def changes(self, token_ids: list[int], draft: list[int]) -> Changes:
        """For the position after the known tokens, which only ever grow, and then these draft tokens."""
        self._count(token_ids[self._counted_tokens :])
        if not draft:
            return self._changes()
        drafted = copy(self)
        drafted._place_of_token, drafted._table = copy(self._place_of_token), copy(self._table)
        drafted._count(draft)
        return drafted._changes()

    def _place(self, token_id: int) -> int:
        if token_id not in self._place_of_token:
            self._place_of_token[token_id] = len(self._table)
            self._table.extend((token_id, 0, 0, 0))
        return self._place_of_token[token_id]

    def _count(self, token_ids: list[int]) -> None:
        for position, token_id in enumerate(token_ids, self._counted_tokens):
            self._table[self._place(token_id) + (2 if position < self._prompt_tokens else 3)] += 1
        self._counted_tokens += len(token_ids)

    def _changes(self) -> Changes:
        settings = self._settings
        ids, biases, in_prompt, in_answer = np.array(self._table).reshape(-1, 4).T
        in_all = in_prompt + in_answer
        frequencies = in_all / self._counted_tokens if settings.relative_frequency else in_answer
        shifts = biases - settings.frequency_penalty * frequencies - settings.presence_penalty * (in_answer > 0)
        factors = np.where(in_all > 0, settings.repetition_penalty, 1)
        return Changes(ids.astype(np.int64), factors.astype(np.float32), shifts.astype(np.float32))
