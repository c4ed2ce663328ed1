import pytest

from tests.support.tensor_models import write_lookup, write_scale
from tests.support.tensor_router import tensor_router


@pytest.fixture
def root(tmp_path):
    write_scale(tmp_path / "models/scale/1", 1)
    write_lookup(tmp_path / "models/lookup/1")
    return tmp_path / "models"


@pytest.fixture
async def router(root):
    async with tensor_router(root) as router:
        yield router
