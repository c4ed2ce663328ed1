"""Chunked prefill: sharing one step's token budget among the prompts that want it."""

from typing import NamedTuple

from phalanx_router.scheduling.sequence import Sequence


class Claim(NamedTuple):
    tokens: int
    overdue: bool


def share_budget(budget: int, claims: list[Claim]) -> list[int]:
    """How many tokens each claim gets. The claims are oldest first, and there are no more of them than tokens.

    The oldest gets half, so no stream of short prompts can starve it. Overdue ones start, whatever else waits.
    Then come the prompts that can finish in this step, so that a short one is not stuck behind a long one.
    """
    grants = [0] * len(claims)

    def grant(index: int, most: int) -> None:
        nonlocal budget
        tokens = min(most, budget, claims[index].tokens - grants[index])
        grants[index] += tokens
        budget -= tokens

    half = (budget + 1) // 2
    overdue = [index for index, claim in enumerate(claims) if claim.overdue and index > 0]
    if claims:
        grant(0, min(half, budget - len(overdue)))
    share = budget // max(1, len(overdue))
    for index in overdue:
        grant(index, share)
    for index in sorted(range(len(claims)), key=lambda index: claims[index].tokens - grants[index]):
        if claims[index].tokens - grants[index] <= budget:
            grant(index, budget)
    for index in range(len(claims)):
        grant(index, budget)
    return grants


def around_uncut_runs(sequences: list[Sequence], grants: list[int]) -> list[int]:
    """Move each grant's end out of a run that must be computed whole. Only the oldest to need it gets more."""
    fitted, may_overrun = [], True
    for sequence, tokens in zip(sequences, grants, strict=True):
        first = sequence.computed_tokens
        if tokens and (run := sequence.uncut_run_at(first + tokens)):
            tokens = max(run.start - first, 0)
            if not tokens and may_overrun:
                tokens, may_overrun = run.stop - first, False
        fitted.append(tokens)
    return fitted
