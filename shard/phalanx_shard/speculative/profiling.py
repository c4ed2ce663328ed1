"""Measures, at start, what a step and a draft model's pass cost by their number of rows. Every rank takes part."""

import logging
import time
from collections.abc import Callable
from functools import partial

import torch

from phalanx_shard.execution.model_runner import ModelRunner
from phalanx_shard.execution.sequence import Span, StepWork
from phalanx_shard.execution.transfers import Readback
from phalanx_shard.options import ShardOptions
from phalanx_shard.speculative.draft_model import ModelDrafter
from phalanx_shard.speculative.policy import CostCurve, Costs

logger = logging.getLogger(__name__)

_TRIES = 3
_GROWTH = 4  # of the rows, from one point to the next, as in a GPU's warm-up
# Once a step takes this many times as long as one row's, arithmetic sets the pace, and the curve goes on straight.
_COMPUTE_BOUND = 2


@torch.inference_mode()
def profile(runner: ModelRunner, options: ShardOptions, vocab_size: int) -> None:
    """Leaves the drafter with its costs, and every rank with the largest batch that is worth drafting for."""
    drafter, most = runner.drafter, 0
    costs = measure(runner, options.max_sampled_rows, vocab_size)
    if costs is not None and isinstance(drafter, ModelDrafter):
        drafter.costs, most = costs, costs.largest_batch(options.max_batch_size)
        times = f"a pass takes {1e3 * costs.draft_pass(1):.1f} ms, and a step {1e3 * costs.step(1):.1f} ms"
        if most:
            logger.info(f"{options.draft_model} drafts for batches of up to {most}: {times}")
        else:
            logger.warning(f"{options.draft_model} is too slow to save any time, and will not draft: {times}")
    [runner.max_drafting_sequences] = runner.broadcast([most])


def measure(runner: ModelRunner, max_rows: int, vocab_size: int) -> Costs | None:
    """None on the ranks that have no draft model."""

    def spans(rows: int) -> list[Span]:
        # Tokens differ, so that they go to different experts.
        return [Span.of_padding(0, [7919 * row % vocab_size]) for row in range(rows)]

    def step(rows: int) -> None:
        work = StepWork.of(spans(rows))
        hidden = runner.forward(work, runner.graphs)
        runner.forward.logits(hidden, work.sampled.rows)
        Readback([hidden.sum(dim=1, dtype=torch.float32)]).wait()

    sizes, seconds, is_done = [1], [_seconds(partial(step, 1))], 0
    while not is_done:
        sizes.append(min(_GROWTH * sizes[-1], max_rows))
        seconds.append(_seconds(partial(step, sizes[-1])))
        [is_done] = runner.broadcast([int(sizes[-1] == max_rows or seconds[-1] > _COMPUTE_BOUND * seconds[0])])
    if not isinstance(drafter := runner.drafter, ModelDrafter):
        return None
    passes = [_seconds(partial(drafter.run, spans(rows), depth=0)) for rows in sizes]
    return Costs(CostCurve(sizes, seconds), CostCurve(sizes, passes))


def _seconds(action: Callable[[], object]) -> float:
    """The fastest try, since whatever disturbs one can only slow it."""
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)
