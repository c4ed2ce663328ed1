"""The report as the tables that docs/gpu.md takes. Failures come last, where the end of a terminal shows them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.gpu_acceptance.aims import NO_GPU, Jobs, judge, timings
from benchmarks.gpu_acceptance.results import Result

_MOST_FAILURES = 25
_OTHERS = {"speed.invariant": "`--batch-invariant`", "speed.transformers": "transformers", "speed.vllm": "vLLM"}
_OTHERS |= {f"speed.{kind}": f"`--quantize {kind}`" for kind in ("int4", "fp8")}


def describe(setup: Mapping[str, str]) -> str:
    warning = "**NO GPU: toy sizes on a CPU, whose figures mean nothing.** " * (setup["GPU"] == NO_GPU)
    return warning + ", ".join(f"{name}: {value}" for name, value in setup.items())


def counts(results: Iterable[Result]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(each["status"] for each in results).items())


def render(jobs: Jobs) -> str:
    by_setup = defaultdict(list)
    for name, job in jobs.items():
        by_setup[f"{job['date']}, {describe(job['setup'])}"].append(name)
    aims = [(aim.name, aim.target, _percent(aim.measured), aim.verdict) for aim in judge(jobs)]
    results = [(name, result) for name, job in jobs.items() for result in job["results"]]
    measured = [
        (name, result["name"], _figures(result["figures"]))
        for name, result in results
        if result["figures"] and not {"load", "tile"} & set(result["figures"])
    ]
    # Of the tests and tiles that skip, only the count is of interest.
    notable = [each for each in results if each[1]["status"] in ("failed", "running")][:_MOST_FAILURES]
    skipped = [each for each in results if each[1]["status"] == "skipped" and each[0] != "speed.sweep"]
    notable += [each for each in skipped if "::" not in each[1]["name"]]
    sections = [
        "".join(f"- {setup} ({', '.join(names)})\n" for setup, names in by_setup.items()),
        _speed(jobs),
        _sweep(jobs),
        _table(["Job", "Check", "Figures"], measured),
        _table(["Aim on an H100", "Target", "Measured", "Verdict"], aims),
        _table(["Job", "Checks", "Seconds"], [(n, counts(job["results"]), job["seconds"]) for n, job in jobs.items()]),
        _table(
            ["Job", "Check", "Outcome", "Why"],
            [(name, result["name"], result["status"], result["detail"][:200]) for name, result in notable],
        ),
    ]
    return "\n".join(filter(None, sections))


def _speed(jobs: Jobs) -> str:
    ours = timings(jobs, "speed.phalanx")
    others = {title: found for job, title in _OTHERS.items() if (found := timings(jobs, job))}
    names = {load: each["name"] for found in (ours, *others.values()) for load, each in found.items()}

    def rate(figures: Mapping[str, Any] | None) -> str:
        if figures is None:
            return ""
        return f"{figures['tokens_per_second']:,.0f}" + (f" ({figures['way']})" if "way" in figures else "")

    rows = []
    for load, name in names.items():
        own = ours.get(load, {})
        shares = [_percent(own.get(share)) for share in ("memory_share", "arithmetic_share")]
        rates = [rate(found.get(load)) for found in others.values()]
        rows.append((name, rate(own or None), f"{own['step_ms']:.2f}" if own else "", *shares, *rates))
    titles = ["Load", "Tokens/s", "ms per step", "Of the memory limit", "Of the arithmetic limit"]
    return _table([*titles, *(f"{title}, tokens/s" for title in others)], rows)


def _sweep(jobs: Jobs) -> str:
    by_case = defaultdict(list)
    for result in jobs.get("speed.sweep", {}).get("results", ()):
        if result["status"] == "passed" and "tile" in result["figures"]:
            by_case[result["figures"]["case"]].append(result["figures"])
    rows = []
    for case, tried in by_case.items():
        best = min(tried, key=lambda each: each["microseconds"])
        usual = next((f"{each['microseconds']:,.1f}" for each in tried if each["is_default"]), "")
        rows.append((case, len(tried), usual, f"{best['microseconds']:,.1f}", best["tile"]))
    return _table(["Kernel", "Tiles timed", "Default, µs", "Best, µs", "Best tile"], rows)


def _figures(figures: Mapping[str, Any]) -> str:
    shown = {name: f"{value:,.2f}" if isinstance(value, float) else value for name, value in figures.items()}
    return ", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in shown.items())


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |\n"

    return line(titles) + "|---" * len(titles) + "|\n" + "".join(map(line, rows)) if rows else ""
