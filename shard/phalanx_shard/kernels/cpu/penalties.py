"""Penalties on a CPU, in numpy: only the few logits of a row that have a count or a bias are touched."""

import numpy as np
from torch import Tensor

from phalanx_shard.kernels.interface import PenalizedRows


def penalize(logits: Tensor, counts: Tensor, rows: PenalizedRows) -> None:
    all_logits, all_counts, inputs = logits.numpy(), counts.numpy(), rows.inputs.numpy()
    for (row, slot, guesses, length), strengths in zip(rows.places.tolist(), rows.strengths.tolist(), strict=True):
        repetition, frequency, presence = strengths
        planes, guessed = all_counts[slot, :, : all_logits.shape[1]], inputs[row + 1 - guesses : row + 1]
        is_touched = (planes[0] | planes[1] | planes[2]) != 0
        is_touched[guessed] = True
        ids = np.flatnonzero(is_touched)
        in_prompt, in_answer, biases = planes[:, ids]
        np.add.at(in_answer, ids.searchsorted(guessed), 1)
        in_all = in_prompt + in_answer
        shifts = biases.view(np.float32) - frequency * (in_all / length if length else in_answer.astype(np.float64))
        shifts -= presence * (in_answer > 0)
        factors, before = np.where(in_all > 0, repetition, 1).astype(np.float32), all_logits[row, ids]
        with np.errstate(all="ignore"):  # a row that is not finite fails later, by itself
            all_logits[row, ids] = np.where(before > 0, before / factors, before * factors) + shifts.astype(np.float32)
