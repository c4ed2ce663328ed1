"""The speeds that Phalanx aims for on an H100, and whether a report meets them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

NO_GPU = "none"
Jobs = Mapping[str, Mapping[str, Any]]


class Aim(NamedTuple):
    name: str
    target: str
    measured: float | None
    verdict: str


def timings(jobs: Jobs, job: str) -> dict[str, dict[str, Any]]:
    """A speed job's figures by load. There are none if it ran on another setup than Phalanx's own did."""
    if job not in jobs or jobs[job]["setup"] != jobs.get("speed.phalanx", jobs[job])["setup"]:
        return {}
    passed = [result for result in jobs[job]["results"] if result["status"] == "passed"]
    return {
        each["figures"]["load"]: each["figures"] | {"name": each["name"]}
        for each in passed
        if "load" in each["figures"]
    }


def judge(jobs: Jobs) -> list[Aim]:
    ours, invariant = timings(jobs, "speed.phalanx"), timings(jobs, "speed.invariant")
    slowing = ours["long"]["step_ms"] / ours["short"]["step_ms"] - 1 if {"long", "short"} <= set(ours) else None
    costs = [invariant[load]["step_ms"] / ours[load]["step_ms"] - 1 for load in ours if load in invariant]
    cost = max(costs) if costs and len(costs) == len(ours) else None

    def aim(name: str, measured: float | None, bound: float, is_floor: bool) -> Aim:
        if measured is None:
            verdict = "not measured"
        elif jobs["speed.phalanx"]["setup"]["GPU"] == NO_GPU:
            verdict = "not judged: no GPU"
        else:
            verdict = "met" if (measured >= bound if is_floor else measured <= bound) else "MISSED"
        return Aim(name, f"at {'least' if is_floor else 'most'} {bound:.0%}", measured, verdict)

    return [
        aim("One stream, of the memory limit", ours.get("one", {}).get("memory_share"), 0.75, True),
        aim("Prefill, of the arithmetic limit", ours.get("prefill", {}).get("arithmetic_share"), 0.6, True),
        aim("What one long context adds to a step", slowing, 0.25, False),
        aim("What `--batch-invariant` adds, on its worst load", cost, 0.1, False),
    ]
