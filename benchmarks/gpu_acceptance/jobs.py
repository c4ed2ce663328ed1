"""Running one job in a process of its own, within a time limit, and leaving none of its processes behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_acceptance import results
from benchmarks.gpu_acceptance.results import Result

ROOT = Path(__file__).parents[2]
_SAVE_SECONDS = 2.0
_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    name: str  # PART.JOB
    arguments: Sequence[str]  # of Python
    most_seconds: float  # so that a hang leaves time for the jobs after it
    environment: Mapping[str, str] = field(default_factory=dict)
    is_preparation: bool = False  # it only saves a later job's time, so how it ends does not count


class Outcome(NamedTuple):
    results: list[Result]
    log: str


def run(job: Job, environment: Mapping[str, str], seconds: float, save: Callable[[list[Result]], None]) -> Outcome:
    """`save` gets the results so far, again and again."""
    deadline = time.monotonic() + seconds
    with tempfile.NamedTemporaryFile() as results_file, tempfile.TemporaryFile() as log:
        path = Path(results_file.name)
        process = subprocess.Popen(
            [sys.executable, *job.arguments],
            cwd=ROOT,
            env={**environment, **job.environment, results.RESULTS_VARIABLE: str(path)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while process.poll() is None and (left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, _SAVE_SECONDS))
                save(results.read(path))
            status = process.poll()
        finally:
            _kill_session(process)
        log.seek(max(os.fstat(log.fileno()).st_size - _LOG_BYTES, 0))
        text = log.read().decode(errors="replace")
        ending = f"stopped at its limit of {seconds:.0f} s" if status is None else f"ended with status {status}"
        return Outcome(_concluded(results.read(path), status, ending, text), text)


def failure(detail: str) -> Result:
    return {"name": "The job as a whole", "status": "failed", "detail": detail, "figures": {}}


def _concluded(found: list[Result], status: int | None, ending: str, log: str) -> list[Result]:
    for result in found:
        if result["status"] == "running":
            result.update(status="failed", detail=f"did not finish: the job {ending}")
    is_explained = status is not None and any(result["status"] == "failed" for result in found)
    if not found or (status != 0 and not is_explained):
        last_line = log.strip().rpartition("\n")[2]
        found.append(failure(f"{ending}: {last_line[-300:]}"))
    return found


def _kill_session(leader: subprocess.Popen[bytes]) -> None:
    """A server's children have process groups of their own, but share the job's session. One left would hold memory."""
    deadline = time.monotonic() + 5
    while (members := _living_members(leader.pid)) and time.monotonic() < deadline:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    leader.poll()


def _living_members(session: int) -> list[int]:
    members = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(path.name)) == session:
                state = (path / "stat").read_text().rpartition(")")[2].split()[0]
                # The first thread can be a zombie while the others are still releasing the GPU.
                if state != "Z" or len(list((path / "task").iterdir())) > 1:
                    members.append(int(path.name))
    return members
