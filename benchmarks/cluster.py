"""The cost of tensor parallelism across hosts, and how long streams pause when a host is cut off. Needs root.

python -m benchmarks.cluster
"""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from phalanx_launcher.artifacts.download import locate
from tests.cluster.hosts import running_cluster
from tests.support.checkpoints import SMOLLM2
from tests.support.servers import Server


def arrivals(stream):
    return [time.monotonic() for reply in stream for _ in reply.tokens]


def streams(server, count, tokens):
    options = {"max_new_tokens": tokens, "ignore_eos": True}
    return [server.client.generate_stream(f"Story number {number}:", **options) for number in range(count)]


def tokens_per_second(server, count):
    began = time.monotonic()
    with ThreadPoolExecutor(count) as pool:
        tokens = sum(map(len, pool.map(arrivals, streams(server, count, 64))))
    return tokens / (time.monotonic() - began)


def cut(cluster, server):
    """The longest gap in any stream, and the time until the replica is back, in seconds."""
    victim = next(host for host in cluster.hosts[1:] if host.shards())
    running = streams(server, 4, 200)
    with ThreadPoolExecutor(len(running)) as pool:
        list(pool.map(next, running))
        with victim.cut_off():
            began, times = time.monotonic(), pool.map(arrivals, running)
            server.wait_for("^recovered")
            back = time.monotonic() - began
            return max(later - earlier for each in times for earlier, later in pairwise([began, *each])), back


def main():
    source = locate(SMOLLM2)
    source.fetch_weights()
    with running_cluster(cpus_per_host=1) as cluster:

        def serve(*arguments):
            model = ["--model-id", source.directory, "--shard-threads", 1]
            return Server(*model, *arguments, environment=cluster.head.environment)

        on_ray = ["--ray-address", cluster.address]
        for name, arguments in {
            "1 shard, local": [],
            "1 shard, on Ray": on_ray,
            "2 shards, local": ["--num-shard", 2],
            "2 shards, two hosts": ["--num-shard", 2, *on_ray],
        }.items():
            with serve(*arguments) as server:
                alone, together = (sorted(tokens_per_second(server, count) for _ in range(3))[1] for count in (1, 16))
                print(f"{name}: {alone:.0f} tokens/s for 1 stream, {together:.0f} for 16", flush=True)
        with serve("--num-replicas", 2, "--replica-routing", "round-robin", *on_ray) as server:
            print(
                "a host cut off: streams paused {:.1f} s, the replica was back in {:.1f} s".format(
                    *cut(cluster, server)
                )
            )


if __name__ == "__main__":
    main()
