import os

import pytest

from phalanx_shard.platform.resources import Cores, Resources

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/cpu.max": "450000 100000\n",
    "sys/fs/cgroup/pod/container/memory.max": "1000\n",
    "sys/fs/cgroup/pod/container/memory.stat": "anon 300\nfile 600\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/not/mounted\n1:cpu,cpuacct:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "450000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_rss 300\n",
}


def resources(root, files, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8, 16)))
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Resources(root)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_cgroup_limits_are_respected(tmp_path, monkeypatch, files):
    limited = resources(tmp_path, files, monkeypatch)
    assert limited.free_bytes() == 700
    assert limited.cores(slot=1, num_slots=2) == Cores(2)


def test_threads_are_pinned_only_when_they_take_every_core(tmp_path, monkeypatch):
    unlimited = resources(tmp_path, {"proc/self/cgroup": "0::/\n"}, monkeypatch)
    assert unlimited.cores(slot=1, num_slots=2) == Cores(4, (12, 13, 14, 15))
    assert unlimited.cores(slot=1, num_slots=3) == Cores(2)
    assert unlimited.cores(slot=0, num_slots=1, num_threads=3) == Cores(3)
