"""Logits processors: the watermark, penalties, logit bias and grammar masks, applied before sampling.

Each row's changes are worked out on the host, while a GPU is still busy with the forward pass, and the whole batch
gets them in a fixed number of launches. Only elementwise arithmetic is used, which gives the same bits however torch
vectorises it.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx_shard.execution.sequence import SequenceState
from phalanx_shard.execution.transfers import upload
from phalanx_shard.sampling.penalties import Changes

# The constant that TGI seeds its watermark with. The permutation is always drawn on the host.
_WATERMARK_KEY = 15485863


class LogitsProcessors:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # All by row.
        self._green_lists: dict[int, NDArray[np.bool_]] = {}
        self._deltas: list[float] = []
        self._changes: dict[int, Changes] = {}
        self._forbidden: dict[int, NDArray[np.bool_]] = {}

    def add(self, row: int, sequence: SequenceState, draft: list[int]) -> None:
        """The row's logits are those of the token after the sequence's known ones and these draft tokens."""
        if sequence.settings.HasField("watermark"):
            watermark = sequence.settings.watermark
            self._green_lists[row] = self._green_list((draft or sequence.token_ids)[-1], watermark.gamma)
            self._deltas.append(watermark.delta)
        if sequence.penalties:
            changes = sequence.penalties.changes(sequence.token_ids, draft)
            if changes.token_ids.max() >= self._vocab_size:  # it would land in another request's row
                raise IndexError("a token id is outside the vocabulary")
            self._changes[row] = changes
        if sequence.constraint:
            self._forbidden[row] = sequence.constraint.forbidden(sequence.token_ids + draft, self._vocab_size)

    def applied_to(self, logits: Tensor) -> Tensor:
        device = logits.device
        logits = logits.clone(memory_format=torch.contiguous_format)
        if self._green_lists:
            rows, green = _upload_masks(self._green_lists, device)
            deltas = upload(self._deltas, np.float32, device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).add_(torch.where(green, deltas[:, None], 0)))
        if self._changes:
            ids = [row * self._vocab_size + changes.token_ids for row, changes in self._changes.items()]
            places = upload(np.concatenate(ids), np.int64, device)
            factors = upload(np.concatenate([each.factors for each in self._changes.values()]), np.float32, device)
            shifts = upload(np.concatenate([each.shifts for each in self._changes.values()]), np.float32, device)
            before = logits.view(-1).index_select(0, places)
            logits.view(-1).index_copy_(0, places, torch.where(before > 0, before / factors, before * factors) + shifts)
        if self._forbidden:
            rows, forbidden = _upload_masks(self._forbidden, device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -math.inf))
        return logits

    def _green_list(self, previous_token: int, share: float) -> NDArray[np.bool_]:
        order = torch.randperm(
            self._vocab_size, generator=torch.Generator().manual_seed(_WATERMARK_KEY * previous_token)
        )
        green = np.zeros(self._vocab_size, np.bool_)
        green[order.numpy()[: int(share * self._vocab_size)]] = True
        return green


def _upload_masks(masks: dict[int, NDArray[np.bool_]], device: torch.device) -> tuple[Tensor, Tensor]:
    return upload(list(masks), np.int64, device), upload(list(masks.values()), np.bool_, device)
