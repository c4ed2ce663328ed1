import pytest

from tests.support import checkpoints


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Arguments for a server whose answers outlast any test."""
    directory = checkpoints.write_llama(tmp_path_factory.mktemp("endless"), max_position_embeddings=100_000)
    return ["--model-id", directory, "--num-shard", 2]
