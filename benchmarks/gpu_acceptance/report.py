"""The report's files. Each job's latest results replace its earlier ones, so separate runs add up to one report."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_acceptance import aims, markdown
from benchmarks.gpu_acceptance.results import Result


class Report:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self.jobs: dict[str, dict[str, Any]] = {}
        if (directory / "report.json").exists():
            self.merge(directory / "report.json")

    def merge(self, path: Path) -> None:
        self.jobs |= json.loads(path.read_text())["jobs"]
        self._save()

    def update(self, job: str, setup: dict[str, str], started: float, results: list[Result]) -> None:
        date, seconds = datetime.now(UTC).date().isoformat(), round(time.monotonic() - started)
        self.jobs[job] = {"setup": setup, "date": date, "seconds": seconds, "results": results}
        self._save()

    def add_log(self, job: str, text: str) -> None:
        with (self._directory / f"{job.partition('.')[0]}.log").open("a") as file:
            file.write(f"\n######## {job}, {datetime.now(UTC):%F %T}\n{text}")

    def _save(self) -> None:
        judged = [aim._asdict() for aim in aims.judge(self.jobs)]
        self._write("report.json", json.dumps({"aims": judged, "jobs": self.jobs}, indent=1))
        self._write("report.md", markdown.render(self.jobs))

    def _write(self, name: str, text: str) -> None:
        """Whole or not at all, since the run may be killed at any time."""
        draft = self._directory / f"{name}.new"
        draft.write_text(text)
        draft.replace(self._directory / name)
