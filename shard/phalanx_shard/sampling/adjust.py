"""What a request changes in the logits before a token is drawn.

Only elementwise arithmetic is used, which gives the same bits however torch vectorises it.
"""

import numpy as np
import torch
from torch import Tensor

from phalanx.internal import shard_pb2 as pb

# The constant that TGI seeds its watermark with. The permutation is always drawn on the host.
_WATERMARK_KEY = 15485863


def changes_logits(settings: pb.Sampling) -> bool:
    penalised = settings.repetition_penalty != 1 or settings.frequency_penalty or settings.presence_penalty
    return bool(penalised or settings.logit_bias or settings.HasField("watermark"))


def adjust(logits: Tensor, settings: pb.Sampling, token_ids: list[int], prompt_tokens: int) -> None:
    """Change one row of logits, those of the token after `token_ids`, in place."""
    if settings.HasField("watermark"):
        generator = torch.Generator().manual_seed(_WATERMARK_KEY * token_ids[-1])
        favoured = torch.randperm(len(logits), generator=generator)[: int(settings.watermark.gamma * len(logits))]
        logits[favoured.to(logits.device)] += settings.watermark.delta
    if (penalty := settings.repetition_penalty) != 1:
        seen, _ = _count(token_ids, logits)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if settings.frequency_penalty:
        counted = token_ids if settings.relative_frequency else token_ids[prompt_tokens:]
        seen, counts = _count(counted, logits)
        logits[seen] -= counts * (settings.frequency_penalty / (len(counted) if settings.relative_frequency else 1))
    if settings.presence_penalty:
        logits[_count(token_ids[prompt_tokens:], logits)[0]] -= settings.presence_penalty
    if settings.logit_bias:
        ids, biases = zip(*settings.logit_bias.items(), strict=True)
        logits[list(ids)] += logits.new_tensor(biases)


def _count(token_ids: list[int], like: Tensor) -> tuple[Tensor, Tensor]:
    ids, counts = np.unique(np.array(token_ids, np.int64), return_counts=True)
    return torch.from_numpy(ids).to(like.device), torch.from_numpy(counts).to(like)
