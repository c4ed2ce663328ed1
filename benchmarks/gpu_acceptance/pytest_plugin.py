"""Records each test as a result when it ends, so that those before a hang are not lost."""

import os

import pytest

from benchmarks.gpu_acceptance.results import record

_failed: set[str] = set()


def _is_worker() -> bool:
    """The controller hears of all tests, those that killed their worker too."""
    return "PYTEST_XDIST_WORKER" in os.environ


def pytest_runtest_logstart(nodeid: str) -> None:
    if not _is_worker():
        record(nodeid, "running")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if _is_worker() or report.nodeid in _failed:
        return
    if report.failed:
        _failed.add(report.nodeid)
        crash = getattr(report.longrepr, "reprcrash", None)
        record(report.nodeid, "failed", crash.message[:2000] if crash else report.longreprtext[-2000:])
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)  # pytest's own summary may never come
    elif report.skipped:
        record(report.nodeid, "skipped", report.longrepr[-1] if isinstance(report.longrepr, tuple) else "")
    elif report.when == "call":
        record(report.nodeid, "passed")


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and session.config.option.keyword and not _is_worker():
        record("The tests", "skipped", "none matches -k")
        session.exitstatus = pytest.ExitCode.OK
