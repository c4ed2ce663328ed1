"""A model's ranks as threads of the test's own process, since starting processes for each case would take too long."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.distributed.process_group import ProcessGroup
from phalanx_shard.loader import loading
from phalanx_shard.options import ShardOptions
from phalanx_shard.platform import backends
from tests.support.options import options


class ThreadProcessGroup(ProcessGroup):
    """Stands in for gloo, of which a process can have only one rank. The tuned kernels bring their real group."""

    def __init__(self, rank, size, table, barrier):
        super().__init__(rank, size)
        self._table, self._barrier = table, barrier

    def _everyones(self, x):
        self._table[self.rank] = x.clone()
        self._barrier.wait()
        parts = list(self._table)
        self._barrier.wait()
        return parts

    def all_reduce(self, x):
        return sum(self._everyones(x))

    def gather_columns(self, x, widths):
        parts = self._everyones(x)
        return torch.cat(parts, dim=1) if self.rank == 0 else None

    def broadcast(self, ids):
        return self._everyones(ids)[0]


class Ranks:
    """Takes steps as one runner does."""

    def __init__(self, directory, num_shard=1, **settings):
        values = {"model_path": directory, "revision": "", "device": "cpu", "shard_uds_path": "unused"}
        values |= {"num_shard": num_shard, "shard_threads": 1, "max_batch_total_tokens": 2048} | settings
        self._size = num_shard
        table, barrier = [None] * num_shard, threading.Barrier(num_shard, timeout=120)
        with (
            tempfile.NamedTemporaryFile() as rendezvous,
            mock.patch.object(
                backends, "TorchProcessGroup", lambda rank, size, *_: ThreadProcessGroup(rank, size, table, barrier)
            ),
        ):
            self.shards = self._on_each(
                lambda rank: loading.load(options(ShardOptions, **values, rank=rank), Path(rendezvous.name))
            )
        self.info = self.shards[0].info
        for shard in self.shards:
            shard.runner.open(pb.Open(vocab_size=self.info.vocab_size))

    def step(self, step):
        return self._on_each(lambda rank: self.shards[rank].runner.step(step))[0]

    def _on_each(self, job):
        with ThreadPoolExecutor(self._size) as pool:
            return list(pool.map(job, range(self._size)))
