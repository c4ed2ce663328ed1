import pytest

from tests.support.ranks import Ranks


@pytest.fixture
def load():
    """Load a whole model into this process, and return its runner."""
    return lambda directory, **settings: Ranks(directory, **settings).shards[0].runner
