"""Placing each replica's shards in a Ray placement group."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from phalanx import __version__
from phalanx_launcher.config.settings import SETTINGS, Values
from phalanx_launcher.supervision.child_process import Message
from phalanx_launcher.supervision.placement import Placed, shard_name
from phalanx_launcher.supervision.ray_shards import RemoteShard, ShardActor
from phalanx_shard.options import ShardOptions

logger = logging.getLogger(__name__)

# Ray's PACK may split a group that one host has room for. So that is tried first, for long enough for Ray to have
# taken back the room of the group that is being replaced.
_ONE_HOST_SECONDS = 3.0
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 5.0, 60.0
_POLL_SECONDS = 0.1
# All that leaves this host. API keys do not.
_FOR_SHARDS = {
    *(setting.name for section in SETTINGS.values() for setting in section if "shard" in setting.commands.split()),
    *(field.name for field in fields(ShardOptions)),
    "origins",
}


class RayPlacement:
    def __init__(self, values: Values) -> None:
        threads = values["shard_threads"] or 1
        self._values = {name: values[name] for name in _FOR_SHARDS & values.keys()}
        self._values |= {"shard_threads": threads, "shard_uds_path": "", "version": __version__}
        self._bundle = {"CPU": threads} | ({"GPU": 1} if values["device"] == "cuda" else {})
        self._groups: dict[int, Any] = {}  # Ray's placement group, by replica
        self._silent: dict[str, asyncio.Task[None]] = {}  # by node id
        self._actor_class = ray.remote(ShardActor)

    async def start(self, replica: int) -> Placed:
        nodes = await self._reserve(replica)
        ranks = [{**self._values, "replica": replica, "rank": rank} for rank in range(len(nodes))]
        workers = [self._new_worker(values, node) for values, node in zip(ranks, nodes, strict=True)]
        actors = [each for each in await asyncio.gather(*(worker.describe() for worker in workers)) if each]
        if len(actors) < len(workers):
            return Placed(workers, None)
        addresses = [actor["address"] for actor in actors]
        starts = []
        for worker, values, node in zip(workers, ranks, nodes, strict=True):
            neighbours, visible_gpus = find_neighbours(values["rank"], actors)
            most_shards = min(_capacity(node, self._bundle), len(nodes) * values["num_replicas"])
            values |= {"tcp_addresses": addresses, "ranks_on_host": neighbours, "most_shards_on_host": most_shards}
            starts.append(worker.start(values, visible_gpus))
        await asyncio.gather(*starts)
        return Placed(workers, addresses[0])

    async def aclose(self) -> None:
        ray.shutdown()  # whereupon Ray removes the actors and placement groups, as it does if we are killed

    async def _reserve(self, replica: int) -> list[Message]:
        """Returns each rank's node, as Ray describes it."""
        size, notice_at = self._values["num_shard"], time.monotonic() + _FIRST_NOTICE_SECONDS
        strategy = "STRICT_PACK" if size > 1 and any(map(self._could_hold_all, await _nodes())) else "PACK"
        while True:
            avoided = set(self._silent)
            group = await self._request(replica, strategy, avoided)
            deadline = time.monotonic() + (_ONE_HOST_SECONDS if strategy == "STRICT_PACK" else math.inf)
            while avoided == self._silent.keys() and time.monotonic() < deadline:
                table = await asyncio.to_thread(ray.util.placement_group_table, group)
                if table["state"] == "CREATED":
                    nodes = {node["NodeID"]: node for node in await _nodes()}
                    return [nodes[table["bundles_to_node_id"][rank]] for rank in range(size)]
                if time.monotonic() >= notice_at:
                    notice_at += _NOTICE_SECONDS
                    each = " and ".join(f"{count} {kind}" for kind, count in self._bundle.items())
                    logger.warning(
                        f"waiting for room in the Ray cluster: replica {replica} needs {each} for each of {size} shards"
                    )
                await asyncio.sleep(_POLL_SECONDS)
            if time.monotonic() >= deadline:
                strategy = "PACK"

    async def _request(self, replica: int, strategy: str, avoided: set[str]) -> Any:
        if replica in self._groups:
            await asyncio.to_thread(ray.util.remove_placement_group, self._groups[replica])
        size, selector = self._values["num_shard"], {"ray.io/node-id": f"!in({','.join(avoided)})"}
        self._groups[replica] = await asyncio.to_thread(
            ray.util.placement_group,
            [self._bundle] * size,
            strategy,
            bundle_label_selector=[selector] * size if avoided else None,
        )
        return self._groups[replica]

    def _could_hold_all(self, node: Message) -> bool:
        return bool(node["Alive"]) and _capacity(node, self._bundle) >= self._values["num_shard"]

    def _new_worker(self, values: Values, node: Message) -> RemoteShard:
        actor = self._actor_class.options(
            num_cpus=self._bundle["CPU"],
            num_gpus=self._bundle.get("GPU", 0),
            max_concurrency=8,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._groups[values["replica"]], values["rank"]),
        ).remote()
        name = f"{shard_name(values)} on {node['NodeManagerAddress']}"
        return RemoteShard(name, actor, partial(self._avoid, node))

    def _avoid(self, node: Message) -> None:
        """Ray would place groups on a silent node until it finds that dead, and wait for it meanwhile."""
        if node["NodeID"] not in self._silent:
            logger.warning(f"{node['NodeManagerAddress']} does not answer, and gets no shards until it does")
            self._silent[node["NodeID"]] = asyncio.create_task(self._wait_for_verdict(node["NodeID"]))

    async def _wait_for_verdict(self, node_id: str) -> None:
        """A task there ends when the node answers again, and fails when Ray gives the node up."""
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        task = ray.remote(_do_nothing).options(num_cpus=0, scheduling_strategy=there)
        with suppress(ray.exceptions.RayError):
            await (await asyncio.to_thread(task.remote))  # submitting waits for the head, which may be that node
        del self._silent[node_id]


def find_neighbours(rank: int, actors: Sequence[Message]) -> tuple[list[int], str]:
    """The ranks on a rank's host, and their GPUs in that order, as CUDA_VISIBLE_DEVICES.

    Ray shows an actor only its own GPU, but NCCL does best between GPUs that each of the processes can see.
    """
    neighbours = [other for other, actor in enumerate(actors) if actor["node"] == actors[rank]["node"]]
    return neighbours, ",".join(gpu for other in neighbours for gpu in actors[other]["gpus"])


def _capacity(node: Message, bundle: dict[str, int]) -> int:
    return min(int(node["Resources"].get(kind, 0)) // count for kind, count in bundle.items())


async def _nodes() -> list[Message]:
    return list(await asyncio.to_thread(ray.nodes))


def _do_nothing() -> None:
    pass
