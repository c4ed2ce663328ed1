"""The CPU cores and memory that this process may use, within its affinity mask and cgroup limits."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cores:
    """One rank's compute threads, and the core that each stays on, if any."""

    count: int
    pinned: tuple[int, ...] = ()

    def pin(self, thread: int) -> None:
        """Bind the calling thread. Left alone, Linux may stack a woken helper on the core that woke it."""
        if self.pinned:
            os.sched_setaffinity(0, {self.pinned[thread]})

    @contextmanager
    def pinning(self, thread: int) -> Iterator[None]:
        """For a thread that will go on to start others, which would inherit its one core."""
        allowed = os.sched_getaffinity(0)
        self.pin(thread)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)


class Resources:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def cores(self, slot: int, num_slots: int, num_threads: int | None = None) -> Cores:
        allowed = sorted(os.sched_getaffinity(0))
        count = num_threads or max(1, min([len(allowed), *self._core_quotas()]) // num_slots)
        # With cores to spare, other servers on the host would pin themselves to the same first few.
        if count * num_slots != len(allowed):
            return Cores(count)
        return Cores(count, tuple(allowed[slot * count : (slot + 1) * count]))

    def free_bytes(self) -> int:
        free = [psutil.virtual_memory().available]
        for controller, limit_file, used_key in (
            ("", "memory.max", "anon"),
            ("memory", "memory.limit_in_bytes", "total_rss"),
        ):
            for group in self._groups(controller, limit_file):
                limit = (group / limit_file).read_text().strip()
                # The page cache is charged too, but the kernel gives it up on demand.
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))[used_key]
                if limit != "max":
                    free.append(int(limit) - int(used))
        return max(0, min(free))

    def _core_quotas(self) -> Iterator[int]:
        quotas = [(group / "cpu.max").read_text().split() for group in self._groups("", "cpu.max")]
        for group in self._groups("cpu", "cpu.cfs_quota_us"):
            quotas.append([(group / f"cpu.cfs_{name}_us").read_text().strip() for name in ("quota", "period")])
        return (math.floor(int(quota) / int(period)) for quota, period in quotas if quota not in ("max", "-1"))

    def _groups(self, controller: str, limit_file: str) -> Iterator[Path]:
        """This process's cgroup and its ancestors, where they have the file. Version 2's controller is ''."""
        for line in (self._root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups = (self._root / "sys/fs/cgroup" / controller / path for path in (own, *own.parents))
                yield from (group for group in groups if (group / limit_file).exists())
