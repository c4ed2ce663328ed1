from functools import partial

import pytest

from tests.support.fake_shard import fake_router
from tests.support.scripted import write_image_tokenizer


@pytest.fixture(scope="session")
def image_router(tmp_path_factory):
    """As `fake_router`, for a model that takes images."""
    directory = tmp_path_factory.mktemp("tokenizer")
    return partial(fake_router, directory, image_layout=write_image_tokenizer(directory))
