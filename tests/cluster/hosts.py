"""Hosts on one machine, with a Ray cluster on them. Needs root and iproute2.

Each host has a network namespace, processes and files of its own. They are wired to a bridge in a further namespace,
and have no route out: Ray probes cloud metadata addresses, and must never run where it could reach them.
"""

import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.support.servers import is_gone, wait_until

RAY = Path(sysconfig.get_path("scripts")) / "ray"
HUB_URL = "http://10.77.0.1:8000"
_TOKEN = uuid.uuid4().hex
_CLONE_NEWNET = 0x40000000


def ip(*arguments):
    return subprocess.check_output(["ip", *map(str, arguments)], text=True)


class Namespace:
    def __init__(self, stack):
        self.name = f"phalanx-{uuid.uuid4().hex[:12]}"
        ip("netns", "add", self.name)
        stack.callback(self._remove)
        self.ip("link", "set", "lo", "up")

    def ip(self, *arguments):
        return ip("-netns", self.name, *arguments)

    def processes(self):
        found = []
        for pid in set(map(int, ip("netns", "pids", self.name).split())) - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                process.command = " ".join(process.cmdline())
                found.append(process)
        return found

    @contextmanager
    def entered(self):
        """For this thread, and for the threads and processes that it starts."""
        with Path("/proc/thread-self/ns/net").open() as outside, Path("/run/netns", self.name).open() as inside:
            _enter(inside)
            try:
                yield
            finally:
                _enter(outside)

    def _remove(self):
        processes = self.processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        ip("netns", "delete", self.name)
        wait_until(lambda: all(is_gone(process.pid) for process in processes))


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Host(Namespace):
    def __init__(self, stack, switch, number, root):
        super().__init__(stack)
        self.address = f"10.77.0.{number}"
        self.directory = root / str(number)  # which no other host sees
        self.directory.mkdir()
        self.environment = {
            "HF_HUB_CACHE": str(self.directory / "hub"),
            "HF_ENDPOINT": HUB_URL,
            "RAY_TMPDIR": str(self.directory),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",
            # Ray never gives a host up, which is the harder case, and it cannot do so by mistake on a busy machine.
            "RAY_health_check_failure_threshold": "100000",
        }
        self._stack, self._switch, self._port = stack, switch, f"port{number}"
        switch.ip("link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", self.name)
        switch.ip("link", "set", self._port, "master", "bridge0", "up")
        # An interface's first address is the one that libraries pick when left to themselves.
        self.ip("address", "add", f"10.88.{number}.1/24", "dev", "eth0")
        self.ip("address", "add", f"{self.address}/24", "dev", "eth0")
        self.ip("link", "set", "eth0", "up")
        assert not self.ip("route", "show", "default") and not self.ip("-6", "route", "show", "default")

    def start_ray(self, cpus, *arguments, gpus=()):
        """Everything here ends with the first process, which ends when the tests do, even if they are killed."""
        others = [path for path in self.directory.parent.iterdir() if path != self.directory]
        start = [RAY, "start", "--node-ip-address", self.address, "--num-cpus", cpus, "--num-gpus", len(gpus)]
        start += ["--object-store-memory", 80 << 20, "--temp-dir", self.directory / "ray", "--disable-usage-stats"]
        steps = [["mount", "-t", "tmpfs", "none", path] for path in [*others, "/dev/shm"]]
        script = " && ".join(shlex.join(map(str, step)) for step in [*steps, [*start, *arguments]])
        command = ["ip", "netns", "exec", self.name, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._first = self._stack.enter_context(
            subprocess.Popen(
                [*command, "sh", "-c", f"{script} >&2 && echo started && read _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | self.environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
                cwd="/",
            )
        )

    def wait_for_ray(self):
        assert self._first.stdout.readline() == b"started\n"

    @contextmanager
    def cut_off(self):
        """Packets vanish. The host's own link stays up, so nobody is told."""
        self._switch.ip("link", "set", self._port, "nomaster")
        try:
            yield
        finally:
            self._switch.ip("link", "set", self._port, "master", "bridge0")

    def shards(self):
        return [
            process
            for process in self.processes()
            if "phalanx_launcher.supervision.child_main shard" in process.command
        ]


class Cluster:
    def __init__(self, stack, cpus_per_host, gpus):
        root = Path(stack.enter_context(TemporaryDirectory()))  # short, since Ray's sockets go there
        switch = Namespace(stack)
        switch.ip("link", "add", "bridge0", "up", "type", "bridge")
        self.hosts = [Host(stack, switch, number, root) for number in (1, 2, 3)]
        self.head, *others = self.hosts
        self.address = f"{self.head.address}:6379"
        self.head.start_ray(cpus_per_host, "--head", "--include-dashboard", "false", "--no-monitor")
        self.head.wait_for_ray()
        for host in others:
            host.start_ray(cpus_per_host, "--address", self.address, gpus=gpus if host is others[-1] else ())
        for host in others:
            host.wait_for_ray()

    def shard_counts(self):
        return [len(host.shards()) for host in self.hosts]

    def ask_ray(self, expression):
        """In a process of its own, on the head."""
        script = f"import json, ray; ray.init({self.address!r}); print(json.dumps({expression}))"
        command = ["ip", "netns", "exec", self.head.name, sys.executable, "-c", script]
        return json.loads(subprocess.check_output(command, env=os.environ | self.head.environment).splitlines()[-1])


@contextmanager
def running_cluster(cpus_per_host, gpus=()):
    """The caller is on the head meanwhile. The last host claims to have `gpus`, and Ray takes its word."""
    with ExitStack() as stack:
        cluster = Cluster(stack, cpus_per_host, gpus)
        with cluster.head.entered():
            yield cluster
