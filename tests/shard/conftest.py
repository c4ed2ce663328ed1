from pathlib import Path

import pytest

from phalanx.internal import shard_pb2 as pb
from phalanx_shard import loading
from phalanx_shard.options import ShardOptions
from tests.support.options import options


@pytest.fixture
def load():
    """Load a whole model into this process, and return its runner."""

    def load(directory, **settings):
        values = {"model_path": directory, "revision": "", "num_shard": 1, "device": "cpu", "shard_uds_path": "unused"}
        values |= {"shard_threads": 1, "max_batch_total_tokens": 2048}
        shard = loading.load(options(ShardOptions, **values | settings), Path("unused"))
        shard.runner.open(pb.Open(vocab_size=shard.info.vocab_size))
        return shard.runner

    return load
