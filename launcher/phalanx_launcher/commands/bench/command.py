"""The command line of `phalanx bench`."""

import asyncio
import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from phalanx_launcher.commands.bench.workload import Workload

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _levels(ctx: click.Context, param: click.Parameter, text: str | None) -> list[Any]:
    kind = int if param.name == "concurrency" else float
    try:
        values = [kind(part) for part in text.split(",")] if text is not None else []
    except ValueError:
        values = [0]
    if not all(0 < value < math.inf for value in values):
        raise click.BadParameter("give positive numbers with commas between, such as 1,4,16")
    return values


def _lengths(ctx: click.Context, param: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter("give a positive number or a range, such as 128 or 32-192")
    return int(match[1]), int(match[2] or match[1])


def _output(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Checked now, and not after minutes of measuring."""
    if path is not None and not path.parent.is_dir():
        raise click.BadParameter(f"there is no directory {path.parent}")
    if path is not None and param.name == "plot" and path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"the name must end in one of {', '.join(_PLOT_SUFFIXES)}")
    return path


_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("url", default="http://127.0.0.1:3000")
@click.option("--concurrency", callback=_levels, metavar="N,...", help="Clients at once.  [default: 1,4,16]")
@click.option("--rate", callback=_levels, metavar="R,...", help="Requests per second, as Poisson arrivals.")
@click.option("--requests", type=click.IntRange(min=1), help="Per level.  [default: 4 per client, or 20 s of them]")
@click.option("--prompt-tokens", default="128", callback=_lengths, metavar="N[-M]", help="Each prompt's own length.")
@click.option("--output-tokens", default="128", callback=_lengths, metavar="N[-M]", help="Each answer's length.")
@click.option("--shared-prefix-tokens", default=0, type=click.IntRange(min=0), help="A start that prompts share.")
@click.option(
    "--prompts", default="text", type=click.Choice(["text", "chat", "ids"]), help="Only ids has exact lengths."
)
@click.option("--temperature", default=0.0)
@click.option("--top-p", default=1.0)
@click.option("--ignore-eos/--no-ignore-eos", default=True, help="Ask for answers of full length.")
@click.option("--seed", type=int, help="For the prompts. Repeating it may hit a server's cache.  [default: random]")
@click.option("--model", help="[default: the first that the server lists]")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option("--timeout", default=600, type=click.IntRange(min=1), help="Seconds per request.")
@click.option("--json", "json_path", type=_FILE, callback=_output, help="Write all the figures to this file.")
@click.option("--plot", type=_FILE, callback=_output, help="Draw latency against throughput in this PNG, SVG or PDF.")
def bench(
    url: str, concurrency: list[int], rate: list[float], json_path: Path | None, plot: Path | None, **options: Any
) -> None:
    """Measure the OpenAI-compatible server at URL, at each of several loads.

    Exits with status 1 if any request failed.
    """
    # These imports would slow down every other command.
    import rich

    from phalanx_launcher.commands.bench import report
    from phalanx_launcher.commands.bench.load import BenchError
    from phalanx_launcher.commands.bench.sweep import sweep

    loads: list[report.Level] = [{"concurrency": n, "rate": None} for n in concurrency or ([] if rate else [1, 4, 16])]
    loads += [{"concurrency": None, "rate": per_second} for per_second in rate]
    connection = {
        "url": url if "://" in url else f"http://{url}",
        "api_key": options.pop("api_key"),
        "timeout_seconds": options.pop("timeout"),
    }
    model, requests, seed = (options.pop(name) for name in ("model", "requests", "seed"))
    workload = Workload(**options)
    try:
        model, levels = asyncio.run(sweep(connection, model, workload, loads, requests, seed))
    except BenchError as error:
        raise click.ClickException(str(error)) from error

    rich.print(report.table(levels))
    if json_path is not None:
        json_path.write_text(json.dumps({"model": model, "workload": asdict(workload), "levels": levels}, indent=2))
    if plot is not None:
        report.plot(levels, model, plot)
    if errors := [f"{n} at {report.label(level)}: {error}" for level in levels for error, n in level["errors"].items()]:
        raise click.ClickException("requests failed:\n" + "\n".join(errors[:10]))
