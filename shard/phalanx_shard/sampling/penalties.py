"""Penalties and logit bias: each sequence's token counts stay on the device, and each step adds its new token there."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.execution.sequence import Ints, SequenceState, StepWork, with_room
from phalanx_shard.execution.transfers import upload
from phalanx_shard.kernels.interface import Kernels, PenalizedRows

_IN_PROMPT, _IN_ANSWER, _BIAS = range(PLANES := 3)  # as `Kernels.penalize` takes them
_SETTINGS = np.dtype(
    [("is_on", np.bool_), ("is_relative", np.bool_), ("strengths", np.float32, 3), ("counted", int)], align=True
)


def state_bytes(num_slots: int, vocab_size: int) -> int:
    return num_slots * PLANES * vocab_size * torch.int32.itemsize


class Penalties:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._device = kernels, kernels.device
        self._settings = np.zeros(1, _SETTINGS)  # by slot
        self._counts = torch.empty(0, PLANES, 0, dtype=torch.int32, device=self._device)

    def reserve(self, num_slots: int, vocab_size: int) -> None:
        """A slot's memory is not touched until a sequence with penalties samples there."""
        have = self._counts
        if num_slots > len(have) or vocab_size > have.shape[2]:
            num_slots = max(num_slots, 2 * len(have)) if num_slots > len(have) else len(have)
            self._counts = have.new_empty(num_slots, PLANES, max(vocab_size, have.shape[2]))
            self._counts[: len(have), :, : have.shape[2]] = have

    def admit(self, slot: int, settings: pb.Sampling) -> None:
        strengths = (settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty)
        self._settings = with_room(self._settings, slot)
        self._settings[slot] = (
            strengths != (1, 0, 0) or bool(settings.logit_bias),
            settings.relative_frequency,
            strengths,
            0,
        )

    def rows_of(self, work: StepWork) -> Ints:
        """The sampled rows that have penalties."""
        return self._settings["is_on"][work.sampled.slots].nonzero()[0]

    def apply(self, logits: Tensor, work: StepWork, rows: Ints) -> dict[int, str]:
        """Penalize these rows in place. Returns what went wrong, by row."""
        sampled, slots = work.sampled, work.sampled.slots[rows]
        self.reserve(int(slots.max()) + 1, logits.shape[1])
        settings, guesses, lengths = self._settings.take(slots), sampled.guesses[rows], sampled.positions[rows]
        # A sequence is behind when it first samples, and after a draft. Either way the host has its tokens.
        errors = self._catch_up(work, rows[(guesses == 0) & (settings["counted"] < lengths)], logits.shape[1])
        places = np.array([rows, slots, guesses, lengths * settings["is_relative"]]).T
        # A token that is only on the device is never a draft's, so it is not read.
        inputs = np.maximum(work.token_ids[sampled.rows], 0)
        penalized = PenalizedRows(
            upload(places, np.int32, self._device),
            upload(settings["strengths"], np.float32, self._device),
            upload(inputs, np.int32, self._device),
        )
        self._kernels.penalize(logits, self._counts, penalized)
        return errors

    def count_sampled(self, token_ids: Tensor, work: StepWork, rows: Ints) -> None:
        """But for those of sequences with a draft, since only the host finds out which of them stay."""
        if work.drafts:
            rows = rows[~np.isin(work.sampled.owners[rows], list(work.drafts))]
        slots = work.sampled.slots[rows]
        self._settings["counted"][slots] += 1
        planes, chosen = upload([self._start_of(slots, _IN_ANSWER), rows], np.int64, self._device)
        tokens = token_ids.index_select(0, chosen)
        self._counts.view(-1).index_add_(0, planes + tokens, torch.ones_like(tokens))

    def _catch_up(self, work: StepWork, rows: Ints, vocab_size: int) -> dict[int, str]:
        if not len(rows):
            return {}
        errors, new_slots, entries = {}, [], [np.zeros((2, 0), np.int64)]
        for row in rows.tolist():
            sequence = work.sequences[work.sampled.owners[row]]
            if not (counted := self._settings["counted"][sequence.slot]):
                new_slots.append(sequence.slot)
            self._settings["counted"][sequence.slot] = len(sequence.token_ids)
            planes, token_ids, amounts = _uncounted(sequence, counted)
            if token_ids.max() < vocab_size:
                entries.append(np.stack([self._start_of(sequence.slot, planes) + token_ids, amounts]))
            else:  # it would land among another request's counts
                errors[row] = "sampling failed: a token id is outside the vocabulary"
        self._counts.index_fill_(0, upload(new_slots, np.int64, self._device), 0)
        places, amounts = np.concatenate(entries, axis=1)
        added = upload(amounts, np.int32, self._device)
        self._counts.view(-1).index_add_(0, upload(places, np.int64, self._device), added)
        return errors

    def _start_of(self, slots: Ints | int, planes: Ints | int) -> Ints:
        return np.asarray((slots * PLANES + planes) * self._counts.shape[2])


def _uncounted(sequence: SequenceState, counted: int) -> NDArray[np.int64]:
    """What to add to its counts, as [3, n]: planes, token ids and amounts. A bias's bits are added to a zero, once."""
    first = max(counted, sequence.encoder_tokens)  # as in transformers, repeating an encoder's input costs nothing
    positions = np.arange(first, len(sequence.token_ids))
    planes = np.where(positions < sequence.prompt_tokens, _IN_PROMPT, _IN_ANSWER)
    tokens = np.stack([planes, sequence.token_ids[first:], np.ones_like(planes)])
    biases = {} if counted else dict(sequence.settings.logit_bias)
    bits = np.array(list(biases.values()), np.float32).view(np.int32)
    return np.concatenate([tokens, np.array([[_BIAS] * len(biases), list(biases), bits], np.int64)], axis=1)
