import os

import pytest

from tests.cluster.hosts import HUB_URL, running_cluster
from tests.support import hub


@pytest.fixture(scope="session")
def cluster(smollm2, tiny_llama, tiny_adapters):
    """The tests then run on its head, so downloads come first."""
    if os.geteuid() != 0:
        pytest.exit("the cluster's tests need root, to make network namespaces", returncode=1)
    directories = {"test/smollm2": smollm2, "test/tiny": tiny_llama, "test/adapter": next(iter(tiny_adapters.values()))}
    directories[hub.STALLED] = tiny_llama
    with (
        running_cluster(cpus_per_host=2, gpus=["5", "2"]) as cluster,
        hub.serving(HUB_URL, directories) as (_, cluster.hub_requests),
    ):
        yield cluster
