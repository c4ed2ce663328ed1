import pytest

from tests.support.checkpoints import write_tokenizer
from tests.support.fake_shard import fake_router


@pytest.fixture(scope="session")
def tokenizer_directory(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
async def router(tokenizer_directory):
    async with fake_router(tokenizer_directory) as router:
        yield router
