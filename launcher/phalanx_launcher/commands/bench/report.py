"""A sweep's results as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

Level = dict[str, Any]

_LATENCIES = {"first_token_ms": "First token", "between_tokens_ms": "Between tokens"}
_SHOWN = ("p50", "p90", "p99")


def label(level: Level) -> str:
    return f"{level['rate']:g}/s" if level["rate"] else f"{level['concurrency']} at once"


def table(levels: Sequence[Level]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in (
        "Load",
        "Done",
        "Failed",
        "Tokens/s",
        *(f"{name}, ms\n{' / '.join(_SHOWN)}" for name in _LATENCIES.values()),
    ):
        result.add_column(heading, justify="right")
    for level in levels:
        counts = (str(level["requests"]), str(sum(level["errors"].values())))
        latencies = (" / ".join(_milliseconds(level[key][rank]) for rank in _SHOWN) for key in _LATENCIES)
        result.add_row(label(level), *counts, f"{level['output_tokens_per_second']:.1f}", *latencies)
    return result


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def plot(levels: Sequence[Level], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (key, name) in zip(figure.subplots(1, 2), _LATENCIES.items(), strict=True):
        measured = [level for level in levels if level[key]["p50"] is not None]
        throughputs = [level["output_tokens_per_second"] for level in measured]
        for rank in _SHOWN:
            axes.plot(throughputs, [level[key][rank] for level in measured], marker="o", label=rank)
        for level, throughput in zip(measured, throughputs, strict=True):
            point = (throughput, level[key]["p50"])
            axes.annotate(label(level), point, (0, 7), textcoords="offset points", ha="center", fontsize=8)
        axes.set(xlabel="Output tokens per second", ylabel=f"{name}, ms", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
