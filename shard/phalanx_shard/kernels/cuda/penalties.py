"""The penalty kernel: repetition, frequency and presence penalties and logit bias, from token counts on the device."""

import triton
import triton.language as tl
from torch import Tensor

from phalanx_shard.kernels.interface import PenalizedRows

_SPAN = 2048  # tokens per program


def penalize(logits: Tensor, counts: Tensor, rows: PenalizedRows) -> None:
    vocab = logits.shape[1]
    grid = (len(rows.places), -(-vocab // _SPAN))
    _penalize[grid](logits, logits.stride(0), counts, counts.stride(1), *rows, vocab, SPAN=_SPAN)


@triton.jit(do_not_specialize=["logits", "logits_stride", "plane_stride", "places", "strengths", "inputs", "vocab"])
def _penalize(
    logits: tl.tensor,
    logits_stride: int,
    counts: tl.tensor,
    plane_stride: int,
    places: tl.tensor,
    strengths: tl.tensor,
    inputs: tl.tensor,
    vocab: int,
    SPAN: tl.constexpr,
) -> None:
    places += 4 * tl.program_id(0)
    strengths += 3 * tl.program_id(0)
    row, slot, guesses, length = tl.load(places), tl.load(places + 1), tl.load(places + 2), tl.load(places + 3)
    ids = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    is_token = ids < vocab
    counts += slot.to(tl.int64) * 3 * plane_stride + ids
    in_answer = tl.load(counts + plane_stride, is_token, other=0)
    for back in range(guesses):
        in_answer += (ids == tl.load(inputs + row - back)).to(tl.int32)
    in_all = tl.load(counts, is_token, other=0) + in_answer
    bias = tl.load(counts + 2 * plane_stride, is_token, other=0).to(tl.float32, bitcast=True)

    frequency = tl.where(length > 0, in_all, in_answer).to(tl.float32) / tl.maximum(length, 1).to(tl.float32)
    shift = bias - tl.load(strengths + 1) * frequency - tl.where(in_answer > 0, tl.load(strengths + 2), 0.0)
    factor = tl.where(in_all > 0, tl.load(strengths), 1.0)
    logits += row.to(tl.int64) * logits_stride + ids
    before = tl.load(logits, is_token, other=0)
    tl.store(logits, tl.where(before > 0, before / factor, before * factor) + shift, is_token)
