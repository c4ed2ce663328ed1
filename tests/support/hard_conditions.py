"""Runs each flood against a server with a memory limit, while its probes and one stream are watched."""

import http.client
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx import PhalanxError
from tests.support.servers import PHALANX, Server, answer_of

CONTEXT_TOKENS = 4096  # that the model needs
HEADROOM_MEGABYTES = 512  # above what the server holds before the first flood
PROBE_SECONDS = 10
_STREAM = {"max_new_tokens": 1500, "ignore_eos": True, "temperature": 1.0, "seed": 0}


def hard_pressed_server(model, scale=1):
    """It starts with the usual soft limit on open files. Its bounds shrink with the floods."""
    program = ("sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", PHALANX)
    bounds = ("--max-connections", int(4096 * scale), "--max-receiving-bytes", int((128 << 20) * scale))
    cache = ("--max-batch-total-tokens", 1 << 16)  # by default it is sized for the machine, and not for our limit
    return Server("--model-id", model, *cache, *(bounds if scale < 1 else ()), program=program)


@dataclass
class Observed:
    outcomes: dict = field(default_factory=dict)
    probes: int = 0
    slowest_probe: float = 0
    longest_gap: float = 0  # between two tokens of the stream
    most_megabytes: float = 0


class HardConditions:
    def __init__(self, server, scale=1):
        self._server, self._scale = server, scale
        self._expected = answer_of(server.client.generate([5], **_STREAM))
        self._launcher = psutil.Process(server.popen.pid)
        self.baseline_megabytes = self._megabytes()
        self.limit_megabytes = self.baseline_megabytes + HEADROOM_MEGABYTES

    def run(self, flood):
        """Fails if a probe fails, the stream's answer changes, a process restarts, or the memory limit is passed."""
        seen, is_over, ports = Observed(), threading.Event(), self._server.ports

        def repeat(watch, pause):
            while not is_over.wait(pause):
                watch(seen)

        watches = ((self._enforce_memory_limit, 0.05), (self._probe, 0.1), (partial(self._stream, is_over), 0.01))
        with ThreadPoolExecutor() as threads:
            watchers = [threads.submit(repeat, *each) for each in watches]
            arguments = map(str, (flood, ports["port"], ports["grpc_port"], self._scale))
            try:
                result = subprocess.run([sys.executable, "-m", "tests.support.floods", *arguments], capture_output=True)
            finally:
                is_over.set()
            for watcher in watchers:
                watcher.result()
        assert not result.returncode, result.stderr.decode()[-3000:]
        assert seen.probes and not self._server.errors, self._server.errors
        assert not self._server.metric("phalanx_restarts_total")
        seen.outcomes = json.loads(result.stdout)
        return seen

    def _megabytes(self):
        total = 0
        for process in (self._launcher, *self._launcher.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 1e6

    def _enforce_memory_limit(self, seen):
        """As a container's would, but with no need for privileges. The launcher's children end with it."""
        seen.most_megabytes = max(seen.most_megabytes, self._megabytes())
        if seen.most_megabytes > self.limit_megabytes:
            self._launcher.kill()
            raise MemoryError(f"killed at {seen.most_megabytes:.0f} MB; the limit is {self.limit_megabytes:.0f} MB")

    def _probe(self, seen):
        """Each on a new connection and with no second try, as a kubelet's."""
        for path in ("/livez", "/readyz", None):
            began = time.monotonic()
            if path:
                port = self._server.ports["port"]
                with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PROBE_SECONDS)) as connection:
                    connection.request("GET", path)
                    assert connection.getresponse().status == 200
            else:
                with grpc.insecure_channel(self._server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                    stub = health_pb2_grpc.HealthStub(channel)
                    reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=PROBE_SECONDS)
                assert reply.status == reply.SERVING
            seen.probes += 1
            seen.slowest_probe = max(seen.slowest_probe, time.monotonic() - began)

    def _stream(self, is_over, seen):
        answer, last = [], None
        try:
            for reply in self._server.client.generate_stream([5], **_STREAM):
                now = time.monotonic()
                seen.longest_gap, last = max(seen.longest_gap, now - (last or now)), now
                answer += answer_of(reply)
                if is_over.is_set():
                    assert answer == self._expected[: len(answer)]
                    return
        except PhalanxError as error:
            assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and not answer, error
        else:
            assert answer == self._expected
