"""The logits processors that need a sequence's tokens on the host: watermarks, grammars and minimum lengths.

They are worked out while a GPU is busy with the forward pass, and the whole batch gets them in a fixed number of
launches. Only elementwise arithmetic is used, which gives the same bits however torch vectorises it.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phalanx_shard.execution.sequence import SequenceState
from phalanx_shard.execution.transfers import upload
from phalanx_shard.sampling.grammar import Constraint

# The constant that TGI seeds its watermark with. The permutation is always drawn on the host.
_WATERMARK_KEY = 15485863


class TokenMasks:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # All by row.
        self._green_lists: dict[int, NDArray[np.bool_]] = {}
        self._deltas: list[float] = []
        self._forbidden: dict[int, NDArray[np.bool_]] = {}

    def add(self, row: int, sequence: SequenceState, constraint: Constraint | None, draft: list[int]) -> None:
        """The row's logits are those of the token after the sequence's known ones and these draft tokens."""
        if sequence.settings.HasField("watermark"):
            watermark = sequence.settings.watermark
            self._green_lists[row] = self._green_list((draft or sequence.token_ids)[-1], watermark.gamma)
            self._deltas.append(watermark.delta)
        if constraint:
            self._forbidden[row] = constraint.forbidden(sequence.token_ids + draft, self._vocab_size)
        if len(sequence.token_ids) + len(draft) - sequence.prompt_tokens < sequence.settings.min_tokens:
            forbidden = self._forbidden[row].copy() if constraint else np.zeros(self._vocab_size, np.bool_)
            forbidden[list(sequence.settings.end_ids)] = True
            if not forbidden.all():  # a grammar that has nothing more to say ends the answer
                self._forbidden[row] = forbidden

    def add_watermarks(self, logits: Tensor) -> None:
        if self._green_lists:
            rows, green = _upload_masks(self._green_lists, logits.device)
            deltas = upload(self._deltas, np.float32, logits.device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).add_(torch.where(green, deltas[:, None], 0)))

    def remove_forbidden(self, logits: Tensor) -> None:
        if self._forbidden:
            rows, forbidden = _upload_masks(self._forbidden, logits.device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -math.inf))

    def _green_list(self, previous_token: int, share: float) -> NDArray[np.bool_]:
        order = torch.randperm(
            self._vocab_size, generator=torch.Generator().manual_seed(_WATERMARK_KEY * previous_token)
        )
        green = np.zeros(self._vocab_size, np.bool_)
        green[order.numpy()[: int(share * self._vocab_size)]] = True
        return green


def _upload_masks(masks: dict[int, NDArray[np.bool_]], device: torch.device) -> tuple[Tensor, Tensor]:
    return upload(list(masks), np.int64, device), upload(list(masks.values()), np.bool_, device)
