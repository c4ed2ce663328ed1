"""Checks and times Phalanx on this machine's GPU, or at toy size without one. Needs no network and installs nothing."""

import argparse
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu_acceptance import jobs, markdown, plan
from benchmarks.gpu_acceptance.jobs import ROOT, Job
from benchmarks.gpu_acceptance.report import Report

_ENDING_SECONDS = 10  # to kill a job and write the report
_LEAST_SECONDS = 5


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_acceptance", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(plan.PARTS)}, or one job such as speed.sweep (all)")
    add("--output", type=Path, default=ROOT / "build/gpu-acceptance", help="the report's folder, which runs add to")
    add("--merge", type=Path, action="append", default=[], help="another report.json to add; alone, it runs nothing")
    add("--minutes", type=float, default=8.9, help="the limit of each part (8.9)")
    add("-k", dest="keyword", default="", help="only the tests that match, as in pytest")
    add("--quantize", choices=["int8", "int4", "fp8"], help="for the speed part")
    add("--kernels", choices=["auto", "tuned", "reference"], help="for the speed part")
    return parser


def describe_machine() -> dict[str, str]:
    outcome = jobs.run(Job("machine", plan.module("machine"), 120), plan.environment(), 120, lambda _: None)
    if outcome.results[-1]["status"] != "passed":
        sys.exit(f"{outcome.log}\ntorch cannot be used here: {outcome.results[-1]['detail']}")
    return outcome.results[-1]["figures"]


def run_job(job: Job, seconds: float, setup: dict[str, str], report: Report) -> bool:
    """Returns whether nothing failed."""
    print(f"{job.name}: ", end="", flush=True)
    started = time.monotonic()
    save = (lambda _: None) if job.is_preparation else partial(report.update, job.name, setup, started)
    if seconds < _LEAST_SECONDS:
        outcome = jobs.Outcome([jobs.failure(f"not run: the part's time was up; run {job.name} alone")], "")
    else:
        outcome = jobs.run(job, plan.environment(), seconds, save)
    save(outcome.results)
    report.add_log(job.name, outcome.log)
    summary = "done" if job.is_preparation else markdown.counts(outcome.results)
    print(f"{summary} in {time.monotonic() - started:.0f} s", flush=True)
    return job.is_preparation or all(result["status"] != "failed" for result in outcome.results)


def run_parts(arguments: argparse.Namespace, report: Report, scratch: Path) -> bool:
    started = time.monotonic()
    machine = describe_machine()
    has_gpu = machine["GPU"] != markdown.NO_GPU
    print(markdown.describe(machine), flush=True)
    options = [f"--{name}={value}" for name in ("quantize", "kernels") if (value := getattr(arguments, name))]
    extras = {"kernels": arguments.keyword and f"-k {arguments.keyword}", "speed": " ".join(options)}
    known = [*plan.kernel_jobs(has_gpu, arguments.keyword), *plan.speed_jobs(options), *plan.serving_jobs(scratch)]
    names = arguments.parts or plan.PARTS
    if unknown := set(names) - {*plan.PARTS, *(job.name for job in known)}:
        parser().error(f"no such part or job: {min(unknown)}; the jobs are {', '.join(job.name for job in known)}")

    is_well = True
    for part in dict.fromkeys(name.partition(".")[0] for name in names):
        deadline = started + 60 * arguments.minutes - _ENDING_SECONDS
        setup = machine | ({"Options": extras[part]} if extras.get(part) else {})
        chosen = [job for job in known if job.name.startswith(f"{part}.") and (part in names or job.name in names)]
        for job in chosen:
            seconds = deadline - time.monotonic()
            if has_gpu and job is not chosen[-1]:  # the shares are sized for a GPU's host
                seconds = min(seconds, job.most_seconds * max(arguments.minutes / 9, 1))
            is_well &= run_job(job, seconds, setup, report)
        started = time.monotonic()
    return is_well


def main() -> None:
    arguments = parser().parse_intermixed_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running job is killed too
    report, is_well = Report(arguments.output), True
    for path in arguments.merge:
        report.merge(path)
    if arguments.parts or not arguments.merge:
        with tempfile.TemporaryDirectory(prefix="gpu-acceptance-") as scratch:
            is_well = run_parts(arguments, report, Path(scratch))
    print(f"\n{markdown.render(report.jobs)}\nThe report and the logs are in {arguments.output}")
    sys.exit(0 if is_well else 1)


if __name__ == "__main__":
    main()
