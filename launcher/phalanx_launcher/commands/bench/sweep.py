"""Running the levels of a benchmark one after another, with a progress bar."""

import random
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from phalanx_launcher.commands.bench.load import BenchError, Target, run_level
from phalanx_launcher.commands.bench.report import Level, label
from phalanx_launcher.commands.bench.workload import Workload

_REQUESTS_PER_CLIENT = 4
_SECONDS_OF_ARRIVALS = 20
_FEWEST_REQUESTS = 8


async def sweep(
    connection: dict[str, Any],
    model: str | None,
    workload: Workload,
    loads: Sequence[Level],
    requests: int | None,
    seed: int | None,
) -> tuple[str, list[Level]]:
    """Returns the model's name and each load's figures."""
    rng, levels = random.Random(seed), []
    async with aclosing(Target(**connection)) as target:
        model = model or await target.first_model()
        if error := (await target.stream(workload.route, workload.bodies(model, 1, rng)[0])).error:
            raise BenchError(f"the warm-up request failed: {error}")
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
            for load in loads:
                enough = (
                    load["rate"] * _SECONDS_OF_ARRIVALS if load["rate"] else load["concurrency"] * _REQUESTS_PER_CLIENT
                )
                bodies = workload.bodies(model, requests or max(_FEWEST_REQUESTS, round(enough)), rng)
                advance = partial(progress.advance, progress.add_task(label(load), total=len(bodies)))
                levels.append(await run_level(target, workload.route, bodies, **load, on_done=advance))
    return model, levels
