"""How a job reports: a line of JSON for each result, written at once, so that a crash loses only what was running."""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

RESULTS_VARIABLE = "GPU_ACCEPTANCE_RESULTS"

Status = Literal["running", "passed", "failed", "skipped"]
Result = dict[str, Any]


class SkippedError(Exception):
    """The machine lacks what a check needs."""


def record(name: str, status: Status, detail: str = "", **figures: Any) -> None:
    """A later result replaces an earlier one of the same name."""
    line = json.dumps({"name": name, "status": status, "detail": detail, "figures": figures})
    if path := os.environ.get(RESULTS_VARIABLE):
        with Path(path).open("a") as file:
            file.write(line + "\n")
    else:
        print(line, flush=True)


@contextmanager
def check(name: str) -> Iterator[dict[str, Any]]:
    """Records how the block ends, with the figures that it puts in the dictionary. The job goes on after an error."""
    figures: dict[str, Any] = {}
    record(name, "running")
    try:
        yield figures
    except SkippedError as reason:
        record(name, "skipped", str(reason), **figures)
    except Exception as error:
        traceback.print_exc()
        record(name, "failed", f"{type(error).__name__}: {error}"[:2000], **figures)
    else:
        record(name, "passed", **figures)


def read(path: Path) -> list[Result]:
    results = {}
    for line in path.read_text().splitlines():
        with suppress(json.JSONDecodeError):  # the last line may be half written
            result = json.loads(line)
            results[result["name"]] = result
    return list(results.values())
